// Two clips side by side, of which a person picks the better.

import { Player } from "./player.js";
import { ask, byId, prefer, state, tell } from "./store.js";

export class CompareView {
  constructor(onUndo) {
    Object.assign(this, { waiting: [], skipped: 0, players: [], pair: null, turn: null });
    for (const [id, key] of [["prefer-1", "1"], ["prefer-2", "2"], ["skip", "0"]]) byId(id).onclick = () => this.press(key);
    byId("undo-pair").onclick = onUndo;
  }

  close() {
    for (const player of this.players) player.close();
    Object.assign(this, { pair: null, turn: null });
    delete byId("sides").dataset.pair;
  }

  async open(undone) {
    this.close();
    const turn = (this.turn = {});
    if (undone) this.waiting.unshift(undone);
    try {
      if (!this.waiting.length) this.waiting = await ask(`pairs?skip=${this.skipped}`);
      const pair = this.waiting[0];
      const episodes = await Promise.all((pair?.sides ?? []).map(({ id }) => ask(`episodes/${id}`)));
      if (this.turn === turn) this.show(pair, episodes);
    } catch (error) {
      tell(error.message, true);
    }
  }

  show(pair, episodes) {
    this.pair = pair;
    byId("sides").hidden = !pair;
    byId("pair-task").textContent = episodes[0]?.task ?? "";
    const none = state.finished ? "No pair is left to judge." : "The pairs come once the checks are done.";
    byId("pair-note").textContent = pair ? "The pairs that the scorer is least sure of come first." : none;
    if (!pair) return;
    const containers = byId("sides").querySelectorAll(".cameras");
    this.players = pair.sides.map(({ id, clip }, side) => new Player(containers[side], id, episodes[side], clip));
    for (const player of this.players) player.play({ loop: true });
    byId("sides").dataset.pair = pair.sides.map(({ id, clip }) => `${id}:${clip.start}`).join(" ");
  }

  press(key) {
    if (!this.pair || !["0", "1", "2"].includes(key)) return false;
    const pair = this.waiting.shift();
    this.close();
    if (key === "0") this.skipped++;
    (key === "0" ? Promise.resolve() : prefer(pair, Number(key) - 1)).then(() => this.open());
    return true;
  }
}
