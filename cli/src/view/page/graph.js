// The graph: a row for each step, with the lanes drawn over the rows in sight.

import { counted, el, svg, tinted } from "./dom.js";
import { List, ROW } from "./list.js";
import { badge, branchBadge, marks, named, stateBadge } from "./marks.js";
import { nameOf } from "./model.js";
import { call } from "./server.js";
/** @import {Model, Row} from "./model.js" */
/** @import {Changed, Step} from "./server.js" */

/** @typedef {Row & {above: number, folded: number}} Line `above` is the index of its nearest ancestor that is shown. */

const LANE = 15;
const MARGIN = 20;
const MOST_NAMES = 2;

const x = (/** @type {number} */ lane) => MARGIN + lane * LANE;
const y = (/** @type {number} */ index) => (index + 0.5) * ROW;

/** @param {Step} step */
const isIncomplete = (step) => !step.complete && !step.is_files_only;

/** @param {Changed | undefined} changed */
function filesBadge(changed) {
  if (!changed?.count) return null;
  const { count, first } = changed;
  const label = first[0].split("/").at(-1) + (count > 1 ? ` +${count - 1}` : "");
  return Object.assign(badge("faint files wide", label), { title: `Changed ${first.join(", ")}${count > first.length ? ", …" : ""}` });
}

const SHAPES = {
  step: "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
  merge: "m0-5 5 5-5 5-5-5z",
  refusal: "m-4.5-4.5 9 9m0-9-9 9",
  incomplete: "m0-5 5 9h-10z",
};

export class Graph {
  #model;
  #lanes = 1;
  /** The files that each step changed, which are asked for once its row is in sight. @type {Map<string, Changed>} */
  #changed = new Map();
  #isAsking = false;
  isFolded = false;

  /** @param {HTMLElement} element @param {Model} model @param {(step: Step) => void} onChoose */
  constructor(element, model, onChoose) {
    this.#model = model;
    /** @type {List<Line>} */
    this.list = new List(element, {
      keyOf: (line) => line.step.id,
      draw: (line) => this.#row(line),
      onChoose: (line) => onChoose(line.step),
      overlay: (first, end) => {
        this.#askForFiles(this.list.items.slice(first, end));
        return this.#drawing(first, end);
      },
    });
  }

  /** @param {Line[]} lines */
  async #askForFiles(lines) {
    const ids = lines.flatMap(({ step }) => (step.has_changes && !this.#changed.has(step.id) ? [step.id] : []));
    if (this.#isAsking || !ids.length || !this.#model.isDaemonRunning) return;
    this.#isAsking = true;
    // After a failure the rows do without, and the next drawing asks again.
    const answers = await call("changed", ids).catch(() => []);
    this.#isAsking = false;
    for (const [id, changed] of answers) this.#changed.set(id, changed);
    if (answers.length) this.list.draw();
  }

  /** @param {Row} row */
  #isPlain({ step }) {
    const { children, tips, steps } = this.#model;
    const isMarked = step.refusals > 0 || isIncomplete(step) || step.notes > 0 || step.said.length > 0 || step.parents.length !== 1;
    const startsLine = children.get(step.parents[0])?.length !== 1 || steps.get(step.parents[0])?.branch !== step.branch;
    return !isMarked && !startsLine && !tips.has(step.id) && children.get(step.id)?.length === 1;
  }

  /** @param {string | null} kept A step that stays even if it is plain. */
  update(kept = this.list.chosen) {
    /** @type {Line[]} */
    const lines = [];
    /** @type {Map<string, number>} */
    const indexes = new Map();
    let folded = 0;
    for (const row of this.#model.rows) {
      const above = indexes.get(row.step.parents[0]) ?? -1;
      const isHidden = this.isFolded && row.step.id !== kept && this.#isPlain(row);
      indexes.set(row.step.id, isHidden ? above : lines.push({ ...row, above, folded }) - 1);
      folded = isHidden ? folded + 1 : 0;
    }
    this.#lanes = lines.reduce((most, line) => Math.max(most, line.lane + 1), 1);
    this.list.set(lines);
  }

  /** @param {string} id */
  show(id) {
    if (this.isFolded && !this.list.indexes.has(id)) this.update(id);
    this.list.show(id);
  }

  /** @param {Line} line */
  #row({ step, lane, above, folded, isAbandoned }) {
    const tips = this.#model.tips.get(step.id) ?? [];
    const [model, before] = [step.id, step.parents[0]].map((id) => this.#model.asking.get(id)?.asked ?? null);
    const words = [step.prompt ?? [], step.said].flat().map((text) => `> ${text}`);
    const row = el(
      "div",
      `${isAbandoned ? "abandoned" : ""} ${above < 0 ? "first" : ""}`,
      named("name", nameOf(step), step.branch),
      folded > 0 && badge("faint", `after ${counted(folded, "step")}`),
      el("span", "grow mono", ...words.map((text) => el("span", "info", `${text} `)), el("span", step.subject.startsWith("> ") ? "info" : "", step.subject)),
      model !== null && model !== before && badge("info model wide", model),
      filesBadge(this.#changed.get(step.id)),
      ...marks(step),
      ...tips.slice(0, MOST_NAMES).map((branch) => branchBadge(branch.name)),
      tips.length > MOST_NAMES && badge("faint", `+${tips.length - MOST_NAMES}`),
      tips.length === 1 && stateBadge(tips[0]),
    );
    row.style.paddingLeft = `${x(lane + 1)}px`;
    return Object.assign(row, { title: `${nameOf(step)}${isAbandoned ? " (abandoned)" : ""}: ${step.subject}` });
  }

  /** @param {number} first @param {number} end */
  #drawing(first, end) {
    const [lines, top, bottom] = [this.list.items, first * ROW, end * ROW];
    const inSight = (/** @type {number} */ index) => Math.max(top - ROW, Math.min(y(index), bottom + ROW));
    const path = (/** @type {Line} */ line, /** @type {string} */ classes, /** @type {string} */ d) =>
      tinted(svg("path", { d, class: `${classes} ${line.isAbandoned ? "abandoned" : ""}` }), line.step.branch);
    const [edges, dots] = /** @type {SVGElement[][]} */ ([[], []]);
    lines.forEach((line, index) => {
      const { step, lane, above } = line;
      if (above >= 0 && above < end && index >= first) {
        const from = lines[above].lane;
        // A fork leaves its parent's lane just above its first step, however far up the parent is.
        if (from === lane) edges.push(path(line, "", `M${x(lane)} ${inSight(above)}V${inSight(index)}`));
        else if (index <= end) edges.push(path(line, "", `M${x(from)} ${y(index - 0.8)}Q${x(from)} ${y(index)} ${x(lane)} ${y(index)}`));
      }
      const source = this.list.indexes.get(step.parents[1]);
      if (source !== undefined && [source, index].some((each) => each >= first && each < end)) {
        const [from, to] = [inSight(source), inSight(index)];
        edges.push(path(line, "merge", `M${x(lines[source].lane)} ${from}C0 ${from} 0 ${to} ${x(lane)} ${to}`));
      }
      if (index < first || index >= end) return;
      const [shape, classes] =
        step.refusals > 0 ? [SHAPES.refusal, "bad"]
        : isIncomplete(step) ? [SHAPES.incomplete, "warn solid"]
        : [step.parents.length > 1 ? SHAPES.merge : SHAPES.step, line.isAbandoned ? "hollow" : "solid"];
      dots.push(path(line, classes, `M${x(lane)} ${y(index)}${shape}`));
    });
    const [width, height] = [x(this.#lanes), bottom - top];
    const drawing = svg("svg", { width, height, viewBox: `0 ${top} ${width} ${height}`, "aria-hidden": "true" });
    drawing.style.top = `${top}px`;
    drawing.append(...edges, ...dots);
    return drawing;
  }
}
