// Joins the list and the three views, and sends each key to the one that is shown.

import { CompareView } from "./compare.js";
import { EpisodeView } from "./episode.js";
import { EpisodeList } from "./list.js";
import { ask, byId, changes, discardStale, element, keepUpToDate, state, tell, undo } from "./store.js";

const listing = await ask("episodes");
const rows = new Map(listing.episodes.map((row) => [row.id, row]));
const list = new EpisodeList(listing.episodes, choose);
const episode = new EpisodeView(undoLast);
const compare = new CompareView(undoLast);
let view = "episode";
let followsTheWorst = !rows.has(location.hash.slice(1)) && !listing.blind; // until the person does anything

function show(name, undonePair) {
  view = name;
  for (const each of ["episode", "compare", "results"]) {
    byId(each).hidden = each !== name;
    byId(`show-${each}`).ariaPressed = String(each === name);
  }
  if (name === "episode") episode.update();
  else episode.player?.pause();
  if (name === "compare") compare.open(undonePair);
  else compare.close();
  if (name === "results") drawResults().catch((error) => tell(error.message, true));
}

function choose(id) {
  if (!rows.has(id)) return;
  if (!followsTheWorst) history.replaceState(null, "", `#${id}`);
  if (list.selected !== id) episode.open(rows.get(id));
  list.select(id);
  show("episode");
}

async function undoLast() {
  const change = await undo();
  if (change?.pair) show("compare", change.pair);
  else if (change) choose(change.id);
}

async function drawResults() {
  const { unmarked, header, rows, verdicts } = await ask("results");
  const line = (cells, kind) => element("tr", {}, ...cells.map((cell) => element(kind, {}, cell)));
  const parts = unmarked
    ? [element("p", {}, `The policies stay hidden until every trial is marked or dropped. Trials left: ${unmarked}.`)]
    : [element("table", {}, line(header, "th"), ...rows.map((row) => line(row, "td"))), ...verdicts.map((text) => element("p", {}, text))];
  byId("results").replaceChildren(element("h2", {}, "Success and time"), ...parts);
}

function drawNotices() {
  const notices = [...new Set(state.notes)].map((note) => element("p", {}, note));
  if (state.stale) {
    const text = `${state.stale} labels are for episodes that have since changed or gone, and do not count. `;
    notices.push(element("p", {}, text, element("button", { onclick: discardStale }, "Discard them")));
  }
  byId("notices").replaceChildren(...notices);
  const flagged = Object.keys(state.flags).length;
  const checked = state.finished ? "Checks done" : `Checked ${state.checked} of ${rows.size}`;
  byId("checks").textContent = `${checked}: ${flagged} flagged`;
}

changes.addEventListener("change", () => {
  drawNotices();
  list.draw();
  if (followsTheWorst && list.shown.length && list.shown[0].id !== list.selected) choose(list.shown[0].id);
  else if (view === "episode") episode.update();
  else if (view === "compare" && !compare.pair && byId("sides").hidden) compare.open();
});

function stopFollowing() {
  if (followsTheWorst && list.selected) history.replaceState(null, "", `#${list.selected}`);
  followsTheWorst = false;
}

addEventListener("pointerdown", stopFollowing);
addEventListener("click", ({ target }) => target.closest("button")?.blur());
addEventListener("keydown", (event) => {
  stopFollowing();
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isCommand = event.ctrlKey || event.metaKey || event.altKey;
  if (event.target.matches("input, select")) return ["Enter", "Escape"].includes(key) && event.target.blur();
  if (isCommand ? key === "z" : key === "u") undoLast();
  else if (isCommand || (event.repeat && !key.startsWith("Arrow"))) return;
  else if (key === "/") byId("search").focus();
  else if (key === "c") show(view === "compare" ? "episode" : "compare");
  else if (key === "ArrowDown" || key === "ArrowUp") choose(list.neighbour(key === "ArrowDown" ? 1 : -1));
  else if (!{ episode, compare }[view]?.press(key, event.shiftKey)) return;
  event.preventDefault();
});

for (const name of ["episode", "compare", "results"]) byId(`show-${name}`).onclick = () => show(name);
document.title = `${listing.title}: robostage review`;
Object.assign(byId("title"), { textContent: listing.title, title: `The marks go to ${listing.files.join(", ")}` });
if (listing.blind) byId("sort").value = "order";
list.draw();
choose(rows.has(location.hash.slice(1)) ? location.hash.slice(1) : list.shown[0].id);
keepUpToDate();
