// Two lines of steps side by side, from where they part.

import { Pane } from "./details.js";
import { byId, counted, el, fill } from "./dom.js";
import { List, ROW } from "./list.js";
import { badge, branchBadge, marks, rewardBadge, tokens } from "./marks.js";
import { nameOf, usageOf } from "./model.js";
/** @import {Model} from "./model.js" */
/** @import {Step} from "./server.js" */

/** @typedef {{key: string, steps: (Step | undefined)[]}} Pair The one with no steps stands for the files at both ends. */

const FILES = "files";

/** @param {Step | undefined} step */
function cell(step) {
  if (!step) return el("div", "cell");
  return el("div", "cell", el("span", "faint", `@${step.step}`), el("span", "grow mono", step.subject), ...marks(step));
}

export class Comparison {
  #model;
  #panes;
  /** Each a branch's name, or else a step's id. @type {string[]} */
  ends = [];

  /** @param {Model} model @param {() => void} onChoose */
  constructor(model, onChoose) {
    this.#model = model;
    this.#panes = ["left", "right"].map((id) => new Pane(byId(id, HTMLElement), model));
    /** @type {List<Pair>} */
    this.list = new List(byId("pairs", HTMLElement), {
      keyOf: (pair) => pair.key,
      draw: ({ key, steps }) => el("div", "", ...(key === FILES ? [el("span", "cell", "Show how their files differ now")] : steps.map(cell))),
      onChoose: () => {
        this.update();
        onChoose();
      },
    });
  }

  /** @param {string[]} ends @param {string} row */
  open(ends, row = "0") {
    this.ends = ends;
    this.list.chosen = row;
    this.update();
    this.list.show(this.list.chosen);
    this.list.element.focus();
  }

  update() {
    const { branches, steps } = this.#model;
    const [left, right] = this.ends.map((end) => steps.get(branches.find((branch) => branch.name === end)?.id ?? end));
    const heading = byId("parting", HTMLElement);
    if (!left || !right) return void fill(heading, "One of these two is no longer there");
    const { base, sides } = this.#model.parting(left.id, right.id);
    fill(heading, base ? `They part at ${nameOf(base)}` : "They share no step");
    [left, right].forEach((tip, side) => {
      const [usage, refusals] = [usageOf(sides[side]), sides[side].reduce((sum, step) => sum + step.refusals, 0)];
      fill(
        byId(side ? "right-total" : "left-total", HTMLElement),
        branchBadge(this.ends[side] === tip.id ? nameOf(tip) : this.ends[side]),
        tip.reward !== null && rewardBadge(tip.reward),
        refusals > 0 && badge("bad", `${refusals} refused`),
        counted(sides[side].length, "step") + (usage ? `; ${tokens(usage)}` : ""),
      );
    });

    const length = Math.max(...sides.map((side) => side.length));
    const pairs = Array.from({ length }, (_, index) => ({ key: String(index), steps: sides.map((side) => side[index]) }));
    this.list.element.style.height = `${(length + 1) * ROW + 2}px`;
    this.list.set([{ key: FILES, steps: [] }, ...pairs]);
    if (this.list.index < 0) this.list.show(FILES);
    const chosen = this.list.items[this.list.index];
    this.#panes[1].element.hidden = chosen.key === FILES;
    if (chosen.key === FILES) this.#panes[0].showDifference(left, right);
    else this.#panes.forEach((pane, side) => pane.showStep(chosen.steps[side]));
  }
}
