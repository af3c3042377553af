// The list of branches, and of the jobs that have scored runs.

import { hrefOf } from "./address.js";
import { byId, counted, el, fill } from "./dom.js";
import { List } from "./list.js";
import { named, rewardBadge, stateBadge } from "./marks.js";
/** @import {Model} from "./model.js" */
/** @import {Branch} from "./server.js" */

const names = new Intl.Collator("en", { numeric: true });

export class Branches {
  #model;

  /** @param {HTMLElement} element @param {Model} model @param {(branch: Branch) => void} onChoose */
  constructor(element, model, onChoose) {
    this.#model = model;
    /** @type {List<Branch>} */
    this.list = new List(element, { keyOf: (branch) => branch.name, draw: (branch) => this.#row(branch), onChoose });
  }

  /** @param {string} order */
  update(order) {
    const rank = (/** @type {Branch} */ branch) => {
      const tip = this.#model.steps.get(branch.id);
      return order === "reward" ? (tip?.reward ?? -Number.MAX_VALUE) : order === "time" ? Date.parse(tip?.time ?? "") : 0;
    };
    this.list.set(this.#model.branches.toSorted((a, b) => rank(b) - rank(a) || names.compare(a.name, b.name)));

    const jobs = [...this.#model.jobs].sort(([a], [b]) => names.compare(a, b));
    const link = (/** @type {[string, unknown[]]} */ [job, runs]) =>
      Object.assign(el("a", "cell", named("grow", job, job), el("span", "faint", counted(runs.length, "run"))), { href: hrefOf({ job }) });
    const [links, box] = [jobs.map(link), byId("jobs", HTMLElement)];
    // Or a press and its release might meet different elements.
    if (links.map((each) => each.textContent).join("") !== box.textContent) fill(box, ...links);
    byId("jobs-title", HTMLElement).hidden = !jobs.length;
  }

  /** @param {Branch} branch */
  #row(branch) {
    const { name, id, state, is_halted, paused_because } = branch;
    const tip = this.#model.steps.get(id);
    const row = el(
      "div",
      "",
      named("grow", name, name),
      stateBadge(branch),
      typeof tip?.reward === "number" && rewardBadge(tip.reward, ""),
      el("span", "faint", tip ? `@${tip.step}` : "damaged"),
    );
    const why = paused_because ? `: the run ${paused_because}` : is_halted ? ", with work left. Resume lets it go on." : "";
    return Object.assign(row, { title: `${name} is ${state}${why}` });
  }
}
