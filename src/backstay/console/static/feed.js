// One route, asked again and again while the page is visible.
import { call } from "./api.js";

export class Feed {
  value = null; // the last good reply
  readS = null; // and when it came
  error = null;
  listeners = [];
  #timer;
  #turn = 0;

  constructor(path, everyS, query = () => ({})) {
    Object.assign(this, { path, everyS, query });
  }

  async refresh() {
    this.stop();
    const turn = this.#turn;
    const outcome = await call(this.path, this.query()).then(
      (value) => ({ value, error: null, readS: Date.now() / 1000 }),
      (error) => ({ error }),
    );
    if (turn !== this.#turn) return; // a later question has been asked
    Object.assign(this, outcome);
    const waitS = this.error ? Math.min(this.everyS, 5) : this.everyS;
    if (!document.hidden) this.#timer = setTimeout(() => this.refresh(), waitS * 1000);
    this.tell();
  }

  tell() {
    for (const listener of this.listeners) listener();
  }

  stop() {
    clearTimeout(this.#timer);
    this.#turn += 1;
  }
}
