import { sparkline } from "./chart.js";
import { empty, h, refresh, table, tile } from "./dom.js";
import { backlog, number, oldest, text } from "./format.js";
import { groupLink, stuckCard, subscriptionOf } from "./stuck.js";

export function overviewPage() {
  let state;
  const [tiles, stuck, list] = [h("div.tiles"), h("div"), h("div")];
  const search = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name", input: () => drawList() });
  const drawList = () => refresh(list, topicTable(state, search.value.trim().toLowerCase()));
  return {
    nodes: [tiles, stuck, h("section.card", h("div.title", h("h2", "Topics and groups"), search), list)],
    update(next) {
      state = next;
      search.hidden = state.topics.length === 0;
      refresh(tiles, totals(state));
      refresh(stuck, stuckCard(state.subscriptions, { limit: 5, named: true }));
      drawList();
    },
  };
}

function totals(state) {
  const { groups } = state;
  // A total with an unknown part is only a lower bound.
  const total = (field, combine, format) => {
    const known = groups.map((group) => group[field]).filter((value) => value != null);
    const value = known.reduce((a, b) => combine(a, b), 0);
    if (known.length === groups.length && state.sampled) return format(value);
    return value > 0 ? `≥ ${format(value)}` : format(null);
  };
  const sum = (a, b) => a + b;
  return [
    tile("Groups", number(state.sampled ? groups.length : null)),
    tile("Backlog", total("backlog", sum, (n) => backlog({ backlog: n, estimate: groups.some((group) => group.estimate) }))),
    tile("Oldest message", total("oldest_age_seconds", Math.max, (seconds) => oldest({ oldest_age_seconds: seconds }))),
    tile("Dead letters", total("dead_letters", sum, number), groups.some((group) => group.dead_letters > 0) && "bad"),
  ];
}

function topicTable(state, wanted) {
  if (!state.sampled) return empty("Nothing to show yet", "The topics appear once the broker answers.");
  if (state.topics.length === 0) {
    return empty("No topics yet", "Declare some with ", h("code", "ferry apply"), ", or start a service that sets ", h("code", "Provision"), ".");
  }
  const matches = (name) => name.toLowerCase().includes(wanted);
  const byTopic = Map.groupBy(state.groups, (group) => group.topic);
  const bodies = state.topics.flatMap((topic) => {
    const groups = (byTopic.get(topic.name) ?? []).filter((group) => matches(topic.name) || matches(group.group));
    if (groups.length === 0 && (topic.dead_letters || !matches(topic.name))) return [];
    const name = h("th.topic", { scope: "rowgroup", rowspan: groups.length || 1 }, text(topic.name));
    if (groups.length === 0) return h("tbody", h("tr", name, h("td.muted", { colspan: 6 }, "no groups")));
    return h("tbody", groups.map((group, i) => h("tr", i === 0 && name, groupCells(group, subscriptionOf(state, group)))));
  });
  if (bodies.length === 0) return empty("Nothing matches", "No topic or group has that in its name.");
  return table([["Topic"], ["Group"], ["Members", "number"], ["Backlog", "number"], ["Over time"], ["Oldest", "number"], ["Dead letters", "number"]], bodies);
}

function groupCells(group, subscription) {
  const href = groupLink(group);
  return [
    h("td", h("a.name", { href }, text(group.group)),
      group.members === 0 && h("span.badge.warn", "no consumer"),
      subscription?.paused && h("span.badge.warn", "paused"),
      subscription?.failing > 0 && h("span.badge.warn", `${number(subscription.failing)} stuck`),
      group.problem && h("span.badge.bad", { title: group.problem }, "not measured")),
    h("td.number", number(group.members)),
    h("td.number", backlog(group)),
    h("td", sparkline(group.history)),
    h("td.number", oldest(group)),
    h("td.number", group.dead_letters > 0 ? h("a.badge.bad", { href }, number(group.dead_letters)) : h("span.muted", number(group.dead_letters))),
  ];
}
