import { get } from "./api.js";
import { empty, failure, fill, h, table } from "./dom.js";
import { body, count, number, text, when } from "./format.js";
import { confirmRedrive } from "./redrive.js";

// deadLetters reads only when asked, never by a timer: on some brokers a look turns the whole queue over.
export function deadLetters(id, signal) {
  const [summary, actions, causesView, lettersView] = [h("span.muted"), h("div.actions"), h("div"), h("div")];
  let readOnly;
  let reading;

  // read drops the answer to any earlier request, so that a slow one cannot replace a newer.
  async function read(path, query, view) {
    reading?.abort();
    reading = new AbortController();
    const own = AbortSignal.any([signal, reading.signal]);
    fill(view, h("div.empty.muted", "Reading…"));
    try {
      return (await get(path, { ...id, ...query }, own))[path];
    } catch (error) {
      if (!own.aborted) fill(view, error.status === 404 ? empty("No dead-letter topic", error.message) : failure(error));
    }
  }

  const redriveButton = (selector, label, request, n, detail) =>
    !readOnly && h(selector, { click: () => confirmRedrive({ ...id, ...request }, n, detail, signal).then((tried) => tried && load()) }, label);

  async function load() {
    const again = h("button", { click: load }, "Refresh");
    fill(summary);
    fill(lettersView);
    fill(actions, again);
    const causes = await read("causes", {}, causesView);
    if (!causes) return;
    if (causes.length === 0) return fill(causesView, empty("No dead letters", "Messages that fail for good appear here, grouped by cause."));

    const total = causes.reduce((sum, cause) => sum + cause.count, 0);
    const choose = (i) => {
      rows.forEach((row, j) => row.classList.toggle("chosen", i === j));
      showLetters(causes[i]);
    };
    // The cause without an ID gathers the rest, and cannot be selected.
    const rows = causes.map((cause, i) => h("tr",
      h("td.number.name", number(cause.count)),
      h("td.wide", cause.id ? h("button.plain.mono", { click: () => choose(i) }, text(cause.text)) : text(cause.text),
        cause.parked > 0 && h("span.badge.warn", `${number(cause.parked)} parked`)),
      h("td.number", when(cause.first)),
      h("td.number", when(cause.last)),
      h("td.number", cause.id !== "" && redriveButton("button", "Redrive", { cause: cause.id }, cause.count, cause.text))));
    fill(summary, `${count(total, "letter")}, ${count(causes.length, "cause")}`);
    fill(actions, again, redriveButton("button", "Redrive all", { all: true }, total));
    fill(causesView, table([["Count", "number"], ["Cause"], ["First", "number"], ["Last", "number"], [""]], h("tbody.causes", rows)));
    if (causes[0].id) choose(0);
  }

  async function showLetters(cause) {
    const letters = await read("letters", { cause: cause.id }, lettersView);
    if (!letters) return;
    if (letters.length === 0) return fill(lettersView, empty("These letters have gone", "Someone has redriven or purged them."));
    const detail = h("div.letter");
    const choose = (i) => {
      const { letter } = letters[i];
      buttons.forEach((button, j) => button.setAttribute("aria-pressed", i === j));
      fill(detail, describe(letters[i]), h("div.actions.full", redriveButton("button", "Redrive this letter", { ref: letter.ref }, 1, letter.error)));
    };
    const buttons = letters.map(({ letter }, i) => h("button.plain", { click: () => choose(i) },
      h("span.name", text(letter.message.key) || "no key"), when(letter.last_failed), h("span.mono", text(letter.message.id))));
    const more = cause.count > letters.length && [`: ${letters.length} of ${number(cause.count)}. For all, use `, h("code", "ferry dlq export")];
    fill(lettersView, h("h3.bar", "Letters of this cause", more), h("div.browser", h("div.letters", buttons), detail));
    choose(0);
  }

  return {
    node: h("section.card", h("div.title", h("h2", "Dead letters"), summary, actions), causesView, lettersView),
    start(isReadOnly) {
      readOnly = isReadOnly;
      if (!reading) load();
    },
  };
}

const pairs = (list) => h("dl", list.map(([name, value]) => [h("dt", text(name)), h("dd", text(value))]));

function describe({ letter, body_bytes: size, cut }) {
  const m = letter.message;
  const fields = Object.entries({
    ID: m.id, Key: m.key, Type: m.type, Version: m.data_version, Source: m.source, Route: m.route, Time: m.time,
    "Deliver at": m.deliver_at, "Expires at": m.expires_at, Correlation: m.correlation_id, Causation: m.causation_id,
    "Idempotency key": m.idempotency_key, "Content type": m.content_type, Attempts: String(letter.attempts),
    Parked: letter.parked && `in the inbox, with ${count(letter.behind ?? 0, "message")} behind it`,
  });
  return [
    h("div.full", h("h3", "Error"), h("pre.bad", text(letter.error) || "None was recorded: the broker itself moved this message.")),
    h("div", h("h3", `Payload, ${count(size, "byte")}`, cut && "; only the start is shown"), h("pre.payload", body(m.body))),
    h("div", h("h3", "Envelope"), pairs(fields.filter(([, value]) => value)), m.headers && [h("h3", "Headers"), pairs(m.headers)]),
    letter.stack && h("div.full", h("h3", "Stack"), h("pre.stack", text(letter.stack))),
  ];
}
