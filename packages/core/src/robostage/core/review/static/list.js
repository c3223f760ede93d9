// The list of episodes. Only the rows up to a little past those in view are in the page.

import { byId, element, labelOf, state } from "./store.js";

const ROWS_AT_ONCE = 100;
const WEIGHTS = { unreadable: 1000, unfinished: 8, "odd ending": 4, disagreement: 4, jump: 3, duplicate: 3 };

const flagsOf = (row) => state.flags[row.id] ?? [];
const taskOf = (row) => state.tasks[row.id] ?? row.task ?? "";
const badness = (row) => flagsOf(row).reduce((sum, flag) => sum + (flag.is_certain ? 100 : 0) + (WEIGHTS[flag.kind] ?? 1), 0);

export function marksInWords(label) {
  return [
    { true: "keep", false: "drop" }[label.keep],
    { true: "success", false: "failure" }[label.success],
    label.done_at !== null && `done at ${label.done_at}`,
    label.trim && `trimmed to ${label.trim[0]}–${label.trim[1] - 1}`,
    label.reference && "reference",
    ...label.precise.map(([start, end]) => `precise ${start}–${end - 1}`),
    label.note,
  ].filter(Boolean);
}

export const tag = (text, kind) => element("span", { className: `tag ${kind}` }, text);
export const flagTag = (flag) => tag(flag.kind, !flag.stands ? "answered" : flag.is_certain ? "fault" : "doubt");

const FILTERS = {
  all: () => true,
  faults: (row) => flagsOf(row).some((flag) => flag.is_certain),
  flagged: (row) => flagsOf(row).length,
  unmarked: (row) => !marksInWords(labelOf(row.id)).length,
  marked: (row) => marksInWords(labelOf(row.id)).length,
  dropped: (row) => labelOf(row.id).keep === false,
  failures: (row) => labelOf(row.id).success === false,
};
const ORDERS = {
  worst: (one, other) => badness(other) - badness(one),
  order: () => 0,
  shortest: (one, other) => (one.length ?? 0) - (other.length ?? 0),
  longest: (one, other) => (other.length ?? 0) - (one.length ?? 0),
  task: (one, other) => taskOf(one).localeCompare(taskOf(other)),
};

export class EpisodeList {
  constructor(rows, onChoose) {
    Object.assign(this, { rows, onChoose, selected: null, shown: [], most: ROWS_AT_ONCE });
    for (const id of ["search", "filter", "sort"]) {
      byId(id).addEventListener("input", () => {
        if (id !== "search") byId(id).blur(); // or the next key would change the choice, and make no mark
        this.most = ROWS_AT_ONCE;
        this.draw({ keepsSelected: false });
        if (this.shown.length && !this.shown.some((row) => row.id === this.selected)) onChoose(this.shown[0].id);
      });
    }
    byId("list").addEventListener("scroll", ({ target }) => {
      if (this.most < this.shown.length && target.scrollTop + 2 * target.clientHeight > target.scrollHeight) {
        this.most += ROWS_AT_ONCE;
        this.draw();
      }
    });
  }

  // An episode that is being marked stays in the list, even once the filter no longer fits it.
  draw({ keepsSelected = true } = {}) {
    const words = byId("search").value.toLowerCase();
    const fits = (row) =>
      FILTERS[byId("filter").value](row) &&
      [row.name, taskOf(row), ...flagsOf(row).map((flag) => flag.kind)].join(" ").toLowerCase().includes(words);
    const stays = keepsSelected && this.shown.some((row) => row.id === this.selected) ? this.selected : null;
    this.shown = this.rows.filter((row) => row.id === stays || fits(row)).sort(ORDERS[byId("sort").value]);
    this.most = Math.max(this.most, this.shown.findIndex((row) => row.id === this.selected) + 10);
    const marked = this.rows.filter(FILTERS.marked).length;
    byId("count").textContent = `${this.shown.length} of ${this.rows.length} episodes shown, ${marked} marked`;
    byId("list").replaceChildren(...this.shown.slice(0, this.most).map((row) => this.item(row)));
  }

  item(row) {
    const kinds = new Map(flagsOf(row).map((flag) => [flag.kind, flag]));
    const about = [row.length && `${row.length} frames`, taskOf(row)].filter(Boolean).join(", ");
    return element(
      "li",
      { ariaSelected: String(row.id === this.selected), onclick: () => this.onChoose(row.id) },
      element("strong", {}, row.name),
      ...[...kinds.values()].map(flagTag),
      ...marksInWords(labelOf(row.id)).map((text) => tag(text, "mark")),
      element("span", { className: "muted" }, about),
    );
  }

  select(id) {
    this.selected = id;
    this.draw();
    byId("list").querySelector('[aria-selected="true"]')?.scrollIntoView({ block: "nearest" });
  }

  neighbour(step) {
    return this.shown[this.shown.findIndex((row) => row.id === this.selected) + step]?.id;
  }
}
