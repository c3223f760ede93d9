// One episode: its cameras, its plots, and the keys that mark it.

import { drawPlot, drawTimeline, followsTargets, spellRange } from "./drawing.js";
import { flagTag, marksInWords, tag } from "./list.js";
import { Player } from "./player.js";
import { ask, byId, element, labelOf, mark, state, tell } from "./store.js";

const toggled = (now, value) => (now === value ? null : value);
const outcome = (value) => (label) => ({ success: toggled(label.success, value), done_at: null });

function trimmed(start, end, length) {
  if (start >= end) return tell("A trim must start before it ends.", true);
  return { trim: start === 0 && end === length ? null : [start, end] };
}

// Each has its key, its name, whether it is on, and the marks that it makes from a label at a frame.
const MARKS = [
  ["k", "Keep", (label) => label.keep === true, (label) => ({ keep: toggled(label.keep, true) })],
  ["d", "Drop", (label) => label.keep === false, (label) => ({ keep: toggled(label.keep, false) })],
  ["s", "Success", (label) => label.success === true, outcome(true)],
  ["f", "Failure", (label) => label.success === false, outcome(false)],
  ["t", "Done here", (label) => label.done_at !== null, (label, frame) => ({ success: true, done_at: toggled(label.done_at, frame) })],
  ["r", "Reference", (label) => label.reference, (label) => ({ reference: !label.reference })],
  ["i", "Trim before", (label) => label.trim?.[0] > 0, (label, frame, length) => trimmed(frame, label.trim?.[1] ?? length, length)],
  ["o", "Trim after", (label, length) => label.trim?.[1] < length, (label, frame, length) => trimmed(label.trim?.[0] ?? 0, frame + 1, length)],
  ["x", "No trim", () => false, (label) => label.trim && { trim: null }],
];

export class EpisodeView {
  constructor(onUndo) {
    this.buttons = MARKS.map(([key, name]) => this.button(key, name, () => this.press(key)));
    this.precise = this.button("p", "Precise span", () => this.press("p"));
    byId("buttons").append(...this.buttons, this.precise, this.button("u", "Undo", onUndo));
    byId("play").onclick = () => this.press(" ");
    byId("timeline").onpointerdown = byId("timeline").onpointermove = (event) => event.buttons && this.seekTo(event);
    addEventListener("resize", () => this.drawPlots());
  }

  button(key, name, onclick) {
    return element("button", { onclick }, `${name} `, element("kbd", {}, key));
  }

  async open(row) {
    this.player?.close();
    const shown = (this.shown = { id: row.id, episode: null, progress: null, spanStart: null });
    this.player = null;
    byId("name").textContent = /^\d/.test(row.name) ? `Episode ${row.name}` : row.name;
    for (const id of ["task", "cameras", "plots", "frame"]) byId(id).replaceChildren();
    this.drawMarks();
    const episode = await ask(`episodes/${row.id}`).catch((error) => tell(error.message, true));
    if (!episode || this.shown !== shown) return;
    shown.episode = episode;
    byId("task").textContent = episode.task;
    this.player = new Player(byId("cameras"), row.id, episode, { onFrame: () => this.drawCursor() });
    this.player.play();
    this.update();
  }

  async update() {
    const shown = this.shown;
    if (!shown) return;
    this.drawMarks();
    if (!shown.episode) return;
    this.drawPlots();
    if (shown.progressAsked === state.finished) return;
    shown.progressAsked = state.finished;
    shown.progress = await ask(`episodes/${shown.id}/progress`).catch((error) => tell(error.message, true));
    if (this.shown === shown) this.drawPlots();
  }

  press(key, isLong = false) {
    if (!this.shown) return false;
    const { id, episode } = this.shown;
    const [frame, decide] = [this.player?.frame, MARKS.find(([own]) => own === key)?.[3]];
    if (decide && (this.player || "kdsfrx".includes(key))) mark(id, (label) => decide(label, frame, episode?.length));
    else if (!this.player) return false;
    else if (key === "p") this.markPrecise(frame);
    else if (key === " ") this.player[this.player.isPlaying ? "pause" : "play"]();
    else if (key === "ArrowLeft" || key === "ArrowRight") {
      this.goTo(frame + (key === "ArrowLeft" ? -1 : 1) * (isLong ? Math.round(episode.fps) : 1));
    } else if (key === "Home" || key === "End") this.goTo(key === "Home" ? 0 : episode.length);
    else return false;
    return true;
  }

  // The first press begins a span and the second ends it. A first press within a span removes that one.
  markPrecise(frame) {
    const { id, spanStart } = this.shown;
    const isAround = ([start, end]) => start <= frame && frame < end;
    this.shown.spanStart = null;
    if (spanStart !== null) {
      const span = [Math.min(spanStart, frame), Math.max(spanStart, frame) + 1];
      mark(id, (label) => ({ precise: [...label.precise, span].sort((one, other) => one[0] - other[0] || one[1] - other[1]) }));
    } else if (labelOf(id).precise.some(isAround)) {
      mark(id, (label) => ({ precise: label.precise.filter((span) => !isAround(span)) }));
    } else {
      this.shown.spanStart = frame;
      tell("Go to the end of the span, and press p again.");
    }
    this.drawMarks();
  }

  goTo(frame) {
    this.player?.pause();
    this.player?.seek(frame);
  }

  seekTo({ offsetX, target }) {
    if (this.player) this.goTo(Math.round((offsetX / target.clientWidth) * (this.shown.episode.length - 1)));
  }

  get flags() {
    return state.flags[this.shown.id] ?? [];
  }

  drawMarks() {
    const label = labelOf(this.shown.id);
    MARKS.forEach(([, , isOn], place) => (this.buttons[place].ariaPressed = String(isOn(label, this.shown.episode?.length))));
    this.precise.ariaPressed = String(this.shown.spanStart !== null);
    byId("marks").replaceChildren(...marksInWords(label).map((text) => tag(text, "mark")));
    const items = this.flags.map((flag) => {
      const frames = flag.end > flag.start + 1 ? `frames ${flag.start} to ${flag.end - 1}` : `frame ${flag.start}`;
      return element("li", { onclick: () => this.goTo(flag.start) }, flagTag(flag), ` ${flag.reason} (${frames})`);
    });
    byId("flags").replaceChildren(...items);
    this.drawCursor();
  }

  drawCursor() {
    if (!this.player) return byId("timeline").getContext("2d").reset();
    const { id, episode, spanStart } = this.shown;
    const { frame, isPlaying } = this.player;
    const openSpan = spanStart === null ? null : [Math.min(spanStart, frame), Math.max(spanStart, frame) + 1];
    drawTimeline(byId("timeline"), episode.length, frame, this.flags, labelOf(id), openSpan);
    byId("frame").textContent = `${frame} of ${episode.length}, ${(frame / episode.fps).toFixed(1)} s`;
    byId("play").textContent = isPlaying ? "Pause" : "Play";
    byId("plots").style.setProperty("--cursor", `${(100 * frame) / Math.max(episode.length - 1, 1)}%`);
  }

  drawPlots() {
    const { episode, progress } = this.shown ?? {};
    if (!episode) return;
    const sharesScale = followsTargets(episode.plots);
    const plots = episode.plots.map(({ name, action, state }) => {
      const ranges = sharesScale ? [[...(action ?? []), ...(state ?? [])]] : [action, state].filter(Boolean);
      return [`${name}: ${ranges.map(spellRange).join(", ")}`, { state, action }];
    });
    if (progress?.values) plots.unshift([progress.name, { progress: progress.values }]);
    const canvases = plots.map(() => element("canvas", { onclick: (event) => this.seekTo(event) }));
    const captions = plots.map(([title]) => element("figcaption", { title }, title));
    byId("plots").replaceChildren(...canvases.map((canvas, place) => element("figure", {}, captions[place], canvas)));
    plots.forEach(([, series], place) => drawPlot(canvases[place], series, episode.length, this.flags, sharesScale));
  }
}
