import { post } from "./api.js";
import { fill, h } from "./dom.js";
import { count, number, text } from "./format.js";

// confirmRedrive asks, redrives and shows the outcome. Once it is closed, it resolves to whether anything was tried.
export function confirmRedrive(request, n, detail, signal) {
  const dialog = h("dialog", { "aria-label": "Redrive" });
  const stopping = new AbortController();
  const rate = h("input", { type: "number", min: 1, placeholder: "no limit" });
  const close = () => dialog.close();
  let tried = false;

  async function redrive() {
    if (!rate.reportValidity()) return;
    tried = true;
    const [bar, status] = [h("progress"), h("p.muted", { role: "status" }, "Starting…")];
    fill(dialog, h("h2", "Redriving"), bar, status, h("div.actions", h("button", { click: close }, "Stop")));
    let last = {};
    try {
      for await (last of post("redrive", { ...request, rate: Number(rate.value) }, stopping.signal)) {
        const p = last.progress;
        if (p?.total > 0) bar.value = p.read / p.total;
        if (p) fill(status, p.ordering ? `Read ${number(p.read)}, to put each key in order` : `${number(p.done)} redriven`);
      }
      if (!last.result) throw new Error("The connection ended early.");
    } catch (error) {
      last.error = error.message;
    }
    const done = last.result && `Redrove ${count(last.result.done, "letter")}`;
    fill(dialog,
      last.error
        ? [h("h2.bad", "The redrive did not finish"), h("pre", text(last.error)), h("p", done && `${done}. `, "The rest are still dead letters.")]
        : [h("h2", done), h("p", "Any that fail again will come back here.")],
      h("div.actions", h("button.primary", { click: close }, "Close")));
    dialog.querySelector("button").focus();
  }

  fill(dialog,
    h("h2", `Redrive ${count(n, "letter")}?`),
    detail && h("pre", text(detail)),
    h("p", n === 1 ? "It goes" : "They go", " back to ", h("strong", text(request.group)), " on ", h("strong", text(request.topic)),
      ", and to no other group, with fresh attempts.", !request.ref && " That includes any that have failed since this list was read."),
    h("label", { hidden: n === 1 }, "Messages a second: ", rate),
    h("div.actions", h("button", { click: close, autofocus: true }, "Cancel"), h("button.primary", { click: redrive }, "Redrive")));
  document.body.append(dialog);
  dialog.showModal();
  signal.addEventListener("abort", close, { signal: stopping.signal });
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    stopping.abort();
    dialog.remove();
    resolve(tried);
  }));
}
