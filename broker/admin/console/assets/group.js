import { chart } from "./chart.js";
import { h, refresh, tile } from "./dom.js";
import { backlog, number, oldest, text } from "./format.js";
import { deadLetters } from "./letters.js";
import { stuckCard } from "./stuck.js";

export function groupPage(id, signal) {
  const [owner, tiles, stuck, history] = [h("span"), h("div.tiles"), h("div"), h("div")];
  const letters = deadLetters(id, signal);
  return {
    nodes: [
      h("div", h("nav", h("a", { href: "#/" }, "All topics")), h("h1", h("span.muted", text(id.topic), " / "), text(id.group), owner)),
      tiles,
      stuck,
      h("section.card", h("div.title", h("h2", "Backlog over time")), history),
      letters.node,
    ],
    update(state) {
      const [group = { history: [] }] = state.groups;
      const [own] = state.subscriptions;
      const problem = state.groups.length === 0 && state.sampled ? "The broker lists no such group." : group.problem;
      refresh(owner, group.owner && h("span.badge", `owner: ${text(group.owner)}`));
      refresh(tiles,
        tile("Backlog", backlog(group)),
        tile("Oldest message", oldest(group)),
        tile("Members", number(group.members)),
        own && tile("In flight here", number(own.in_flight)),
        tile("Dead letters", number(group.dead_letters), group.dead_letters > 0 && "bad"));
      refresh(stuck, stuckCard(state.subscriptions, { limit: 100 }));
      refresh(history, chart(group.history), problem && h("p.note.bad", text(problem)));
      letters.start(state.read_only);
    },
  };
}
