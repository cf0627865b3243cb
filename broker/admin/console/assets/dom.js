// Everything on the page is built here, from elements and text nodes. No string is ever read as markup.

function build(node, classes, attributes, children) {
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

// h("td.number", {title: "…"}, children) makes an element. The attributes may be left out; a function among them is a listener.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return build(document.createElement(tag), classes, attributes, rest);
}

export function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, attributes, children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

// refresh is fill for what is redrawn by a timer: it leaves alone what the user is selecting or has tabbed to.
export function refresh(node, ...children) {
  const selection = getSelection();
  const inUse = node.querySelector(":focus-visible, :active") || (!selection.isCollapsed && node.contains(selection.anchorNode));
  if (!inUse) fill(node, children);
}

export const table = (headings, rows) =>
  h("div.scroll", h("table", h("thead", h("tr", headings.map(([text, kind]) => h(kind ? `th.${kind}` : "th", text)))), rows));

export const empty = (title, ...detail) => h("div.empty", h("strong", title), h("p", detail));

export const failure = (error) => h("div.empty.failed", h("strong", "That did not work"), h("p", error.message));

export const tile = (label, value, tone) => h("div.tile", h("span", label), h(tone ? `strong.${tone}` : "strong", value));
