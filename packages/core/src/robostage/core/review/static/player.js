// Plays all the cameras of one episode in step. It waits for frames that have not come, and never skips them.

import { ask, element } from "./store.js";

const SHEETS_AHEAD = 2;
const SHEETS_KEPT = 12;

export class Player {
  constructor(container, id, episode, { start = 0, end = episode.length, onFrame = () => {} } = {}) {
    Object.assign(this, { container, id, episode, start, end, onFrame, frame: start, isPlaying: false });
    this.sheets = new Map();
    this.views = episode.cameras.map((name) => ({ canvas: element("canvas"), caption: element("figcaption", {}, name) }));
    container.replaceChildren(...this.views.map(({ canvas, caption }) => element("figure", {}, canvas, caption)));
    this.draw();
  }

  close() {
    this.isPlaying = false;
    this.isClosed = true;
    delete this.container.dataset.frame;
  }

  seek(frame) {
    this.frame = Math.min(Math.max(frame, this.start), this.end - 1);
    this.draw();
  }

  play({ loop = false } = {}) {
    if (this.frame === this.end - 1) this.seek(this.start);
    this.isPlaying = true;
    const turn = (this.turn = {});
    let due = performance.now();
    const tick = (now) => {
      if (!this.isPlaying || this.turn !== turn) return;
      const period = 1000 / this.episode.fps;
      const steps = Math.floor(Math.min(Math.max(now - due, 0), Math.max(period, 100)) / period);
      const next = this.frame === this.end - 1 ? this.start : Math.min(this.frame + steps, this.end - 1);
      if (!this.sheet(next).pictures) due = now;
      else if (steps > 0) {
        due = Math.max(due + steps * period, now - period);
        this.isPlaying = loop || next < this.end - 1;
        this.seek(next);
      }
      requestAnimationFrame(tick);
    };
    requestAnimationFrame(tick);
    this.onFrame();
  }

  pause() {
    this.isPlaying = false;
    this.onFrame();
  }

  sheet(frame) {
    const number = Math.floor(frame / this.episode.sheetFrames);
    if (!this.sheets.has(number)) {
      const sheet = { first: number * this.episode.sheetFrames };
      this.sheets.set(number, sheet);
      if (this.sheets.size > SHEETS_KEPT) this.sheets.delete(this.sheets.keys().next().value);
      Promise.all(this.views.map((view, camera) => this.load(view, camera, number))).then((pictures) => {
        sheet.pictures = pictures;
        this.draw();
      });
    }
    return this.sheets.get(number);
  }

  async load(view, camera, number) {
    const path = `episodes/${this.id}/frames/${camera}/${number}`;
    try {
      return await createImageBitmap(await (await fetch(path)).blob());
    } catch {
      view.caption.textContent = await ask(path).catch((error) => error.message);
      return null;
    }
  }

  draw() {
    if (this.isClosed) return;
    const { first, pictures } = this.sheet(this.frame);
    const { sheetFrames, length } = this.episode;
    queueMicrotask(this.onFrame);
    if (!pictures) return;
    pictures.forEach((picture, camera) => {
      const { canvas } = this.views[camera];
      if (!picture) return canvas.getContext("2d").reset();
      const [width, height] = [picture.width, picture.height / Math.min(sheetFrames, length - first)];
      if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
      canvas.getContext("2d").drawImage(picture, 0, (this.frame - first) * height, width, height, 0, 0, width, height);
    });
    this.container.dataset.frame = this.frame;
    for (let ahead = 1; ahead <= SHEETS_AHEAD && first + ahead * sheetFrames < this.end; ahead++) {
      this.sheet(first + ahead * sheetFrames);
    }
  }
}
