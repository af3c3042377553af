// Finds steps: at once by what their rows show, and then by all that is in them, as fast as the server reads that.

import { byId, fill, number } from "./dom.js";
import { nameOf } from "./model.js";
import { call, messageOf } from "./server.js";
/** @import {Model} from "./model.js" */
/** @import {Step} from "./server.js" */

/** The server is asked once the user has stopped typing for this long. */
const TYPING_MS = 150;

export class Finder {
  field = byId("find", HTMLInputElement);
  #status = byId("found", HTMLElement);
  #model;
  #chosen;
  #choose;
  /** The search of the steps' contents. `remark` says why it is not whole. */
  #deep = { hits: new Set(), from: 0, remark: "" };
  #timer = 0;

  /** @param {Model} model @param {() => Step | undefined} chosen @param {(step: Step) => void} choose */
  constructor(model, chosen, choose) {
    this.#model = model;
    this.#chosen = chosen;
    this.#choose = choose;
    this.field.oninput = () => {
      this.restart();
      this.move(0);
    };
  }

  get #text() {
    return this.field.value.trim().toLowerCase();
  }

  /** Forgets what the server has found. */
  restart() {
    this.#deep = { hits: new Set(), from: 0, remark: "" };
    this.extend();
  }

  /** Searches the steps that have come since. */
  extend() {
    clearTimeout(this.#timer);
    if (!this.#text || this.#deep.remark === "so far") return;
    const deep = this.#deep;
    this.#timer = setTimeout(async () => {
      try {
        for (deep.remark = "so far"; deep.remark && deep === this.#deep; ) {
          const [wasNone, known] = [!this.#hits().length, this.#model.steps.size];
          const { hits, next } = await call("find", { text: this.#text, from: deep.from });
          hits.forEach((id) => deep.hits.add(id));
          [deep.from, deep.remark] = next === null ? [known, ""] : [next, "so far"];
          if (deep === this.#deep) wasNone ? this.move(0) : this.#report(this.#hits());
        }
      } catch (error) {
        deep.remark = `in the rows alone: ${messageOf(error).split("\n")[0]}`;
        this.#report(this.#hits());
      }
    }, TYPING_MS);
  }

  /** @param {Step} step */
  #wordsOf(step) {
    const marks = [
      step.failure,
      step.refusals && "refused",
      !step.complete && !step.is_files_only && "incomplete",
      step.is_culprit && "culprit",
      step.reward !== null && `reward ${step.reward}`,
    ];
    const tips = this.#model.tips.get(step.id)?.map((branch) => branch.name) ?? [];
    return [nameOf(step), step.subject, ...marks.filter(Boolean), ...tips].join(" ").toLowerCase();
  }

  /** As indexes of rows. */
  #hits() {
    const text = this.#text;
    const matches = (/** @type {Step} */ step) =>
      this.#deep.hits.has(step.id) || this.#wordsOf(step).includes(text) || (text.length >= 4 && step.id.startsWith(text));
    return text ? this.#model.rows.flatMap((row, index) => (matches(row.step) ? [index] : [])) : [];
  }

  /** @param {number[]} hits */
  #report(hits) {
    const chosen = this.#chosen();
    const at = hits.findIndex((index) => this.#model.rows[index].step === chosen);
    const count = !hits.length ? "none" : at < 0 ? `${number(hits.length)} found` : `${number(at + 1)} of ${number(hits.length)}`;
    fill(this.#status, this.#text && `${count} ${this.#deep.remark}`.trim());
  }

  /** @param {-1 | 0 | 1} direction With 0, the chosen step counts too. */
  move(direction) {
    const [hits, chosen] = [this.#hits(), this.#chosen()];
    const at = this.#model.rows.findIndex((row) => row.step === chosen);
    const hit = direction < 0 ? (hits.findLast((index) => index < at) ?? hits.at(-1)) : (hits.find((index) => index >= at + direction) ?? hits.at(0));
    if (hit !== undefined) this.#choose(this.#model.rows[hit].step);
    this.#report(hits);
  }
}
