// The table of a job's runs, by task and reward.

import { Pane } from "./details.js";
import { byId, counted, el, fill, number } from "./dom.js";
import { List } from "./list.js";
import { badge, named, rewardBadge } from "./marks.js";
import { nameOf, usageOf } from "./model.js";
/** @import {Model, Run} from "./model.js" */

/** @typedef {{key: string, runs: Run[], run?: Run}} Line One with no run heads the `runs` of a task, which are best first. */

const names = new Intl.Collator("en", { numeric: true });

export class JobTable {
  #model;
  #pane;
  name = "";

  /** @param {Model} model @param {() => void} onChoose */
  constructor(model, onChoose) {
    this.#model = model;
    this.#pane = new Pane(byId("run", HTMLElement), model);
    /** @type {List<Line>} */
    this.list = new List(byId("runs", HTMLElement), {
      keyOf: (line) => line.key,
      draw: (line) => (line.run ? this.#row(line.run) : heading(line.runs)),
      onChoose: () => {
        this.#showChoice();
        onChoose();
      },
    });
  }

  /** @param {string} name @param {string | undefined} key */
  open(name, key) {
    this.name = name;
    this.update();
    this.list.show(key && this.list.indexes.has(key) ? key : (this.list.items.at(1)?.key ?? null));
    this.#showChoice();
    this.list.element.focus();
  }

  update() {
    const all = (this.#model.jobs.get(this.name) ?? []).toSorted((a, b) => b.reward - a.reward || names.compare(a.step.branch, b.step.branch));
    const tasks = [...Map.groupBy(all, (run) => run.task ?? "")].sort(([a], [b]) => names.compare(a, b));
    this.list.set(tasks.flatMap(([task, runs]) => [{ key: `task ${task}`, runs }, ...runs.map((run) => ({ key: run.step.id, runs, run }))]));
    fill(byId("job-title", HTMLElement), all.length ? `${this.name}: ${counted(all.length, "run")}` : `${this.name} has no scored run`);
    this.#showChoice();
  }

  /** The chosen run, or a chosen task's best, with the other runs of its task. */
  get choice() {
    const line = this.list.items[this.list.index];
    const run = line?.run ?? line?.runs[0];
    return run && { run, rivals: line.runs.filter((other) => other !== run) };
  }

  #showChoice() {
    const { choice } = this;
    this.#pane.showStep(choice?.run.step);
    byId("show-run", HTMLButtonElement).disabled = !choice;
    byId("compare-runs", HTMLButtonElement).disabled = !choice?.rivals.length;
  }

  /** Without the job's, which all of them start with. @param {string} name */
  shortened(name) {
    return name.startsWith(`${this.name}.`) ? name.slice(this.name.length + 1) : name;
  }

  /** @param {Run} run */
  #row({ step, reward }) {
    const history = this.#model.history(step.id);
    const source = history.find((earlier) => earlier.branch !== step.branch);
    const own = history.filter((earlier) => earlier.branch === step.branch);
    const usage = usageOf(own);
    // What tells the forks of one step apart.
    const strategy = source && source.step > 0 ? own.flatMap((it) => [it.models.substitute ?? [], it.said.map((text) => `> ${text}`)].flat()).join(" ") : "";
    return el(
      "div",
      "run",
      rewardBadge(reward, ""),
      named("grow", this.shortened(step.branch), step.branch),
      strategy !== "" && el("span", "grow", strategy),
      step.failure !== null && badge("faint", step.failure),
      el("span", "faint wide", source && source.step > 0 ? `from ${this.shortened(nameOf(source))}` : ""),
      el("span", "faint figure", counted(step.step, "step")),
      el("span", "faint figure wide", usage ? `${number(usage.output_tokens)} out` : ""),
    );
  }
}

/** @param {Run[]} runs */
function heading(runs) {
  const mean = runs.reduce((sum, run) => sum + run.reward, 0) / runs.length;
  return el("div", "task", el("b", "grow", runs[0].task ?? "All runs"), el("span", "faint", `${counted(runs.length, "run")}, mean ${number(mean)}`));
}
