import { h, svg } from "./dom.js";
import { clock, number } from "./format.js";

// A history is a list of [Unix milliseconds, backlog]. Where the backlog is null it is unknown, and the line breaks.

const peak = (history) => Math.max(0, ...history.map(([, value]) => value));

function plot(history, top) {
  const start = history[0][0];
  const span = history.at(-1)[0] - start || 1;
  const runs = [[]];
  for (const [time, value] of history) {
    if (value == null) runs.push([]);
    else runs.at(-1).push([(100 * (time - start)) / span, 100 - (100 * value) / top]);
  }
  const shapes = runs.filter((run) => run.length).map((run) => [
    svg("path.area", { d: `M${run[0][0]},100L${run.join("L")}V100Z` }),
    svg("path.line", { d: `M${run.join("L")}h0` }),
  ]);
  const label = `Backlog since ${clock(start)}, at most ${number(peak(history))}`;
  return svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" }, svg("title", {}, label), shapes);
}

const drawable = (history) => history.filter(([, value]) => value != null).length > 1;

export const sparkline = (history) => h("div.sparkline", drawable(history) && plot(history, peak(history) || 1));

export function chart(history) {
  if (!drawable(history)) {
    return h("div.chart.waiting", history.at(-1)?.[1] === null ? "The backlog is unknown." : "The chart appears after a few samples.");
  }
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak(history), 1)));
  const top = 2 * unit * Math.max(1, Math.ceil(peak(history) / unit / 2));
  const [first, last] = [history[0][0], history.at(-1)[0]];
  const axis = (kind, labels) => h(`div.${kind}`, labels.map((label) => h("span", label)));
  return h("div.chart", axis("y", [top, top / 2, 0].map(number)), plot(history, top), axis("x", [first, (first + last) / 2, last].map(clock)));
}
