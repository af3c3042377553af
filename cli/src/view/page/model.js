// What the page knows of the store, and the questions that it asks of that.

/** @import {Branch, News, Step, Usage} from "./server.js" */
/** @typedef {{step: Step, lane: number, isAbandoned: boolean}} Row */
/** @typedef {{step: Step, task: string | null, reward: number}} Run */
/**
 * The model that a step's response came from, or else the one that its request is for, and the name that the agent gave.
 * `swap` is the substitution in force, and `open` what its last request names.
 * @typedef {{asked: string | null, named: string | null, open: string | null, swap?: {from: string | null, to: string}}} Asking
 */

export class Model {
  version = 0;
  isDaemonRunning = true;
  /** By the place that the server gave each. @type {Step[]} */
  #places = [];
  /** @type {Map<string, Step>} */
  steps = new Map();
  /** Depth first, so each comes after its first parent. @type {Row[]} */
  rows = [];
  /** @type {Branch[]} */
  branches = [];
  /** By the id of their last step. @type {Map<string, Branch[]>} */
  tips = new Map();
  /** By the id of their first parent, with the one that keeps its lane last. @type {Map<string, Row[]>} */
  children = new Map();
  /** By the job's name. @type {Map<string, Run[]>} */
  jobs = new Map();
  /** By the step's id. @type {Map<string, Asking>} */
  asking = new Map();

  /** @param {News} news */
  take({ version, is_daemon_running, is_fresh, nodes, rows, branches }) {
    if (is_fresh) [this.#places, this.steps] = [[], new Map()];
    for (const [place, step] of nodes) this.steps.set(step.id, (this.#places[place] = step));
    [this.version, this.isDaemonRunning] = [version, is_daemon_running];
    // Without a daemon nothing runs, whatever was last heard.
    const stored = (/** @type {Branch} */ it) => ({ ...it, is_halted: it.has_work, state: it.state === "paused" ? it.state : "stored" });
    this.branches = (branches ?? this.branches).map((branch) => (is_daemon_running ? branch : stored(branch)));
    this.tips = Map.groupBy(this.branches, (branch) => branch.id);
    if (!rows) return;
    this.rows = rows.map(([place, lane, abandoned]) => ({ step: this.#places[place], lane, isAbandoned: abandoned > 0 }));
    this.children = Map.groupBy(this.rows, (row) => row.step.parents[0]);
    const runs = this.rows.flatMap(({ step }) => step.scores.map((score) => ({ ...score, step })));
    this.jobs = Map.groupBy(runs, (run) => run.job);
    for (const { step } of this.rows) if (!this.asking.has(step.id)) this.#noteModel(step);
  }

  /** Its parent's must be known. @param {Step} step */
  #noteModel({ id, parents, models }) {
    const before = this.asking.get(parents[0]);
    const named = models.has_response ? (before?.open ?? models.named) : models.named;
    const swap = models.substitute !== null ? { from: named, to: models.substitute } : before?.swap;
    const bound = swap && { ...swap, from: swap.from ?? named };
    const asked = named !== null && named === bound?.from ? bound.to : named;
    this.asking.set(id, { asked: asked ?? before?.asked ?? null, named, open: models.named ?? before?.open ?? null, swap: bound });
  }

  /**
   * The branch that a user who chooses a step is then following. One that has the step stays so.
   * @param {Step} step @param {Branch | undefined} followed
   */
  branchFor(step, followed) {
    if (followed && this.history(followed.id).includes(step)) return followed;
    const through = this.branchesThrough(step);
    return through.length ? through.find((it) => it.name === step.branch || through.length === 1) : this.branches.find((it) => it.name === step.branch);
  }

  /** Newest first, by first parents. @param {string} id */
  history(id) {
    const all = [];
    for (let step = this.steps.get(id); step; step = this.steps.get(step.parents[0])) all.push(step);
    return all;
  }

  /** The step and all that come of it. @param {Step} step */
  descent(step) {
    const ids = new Set([step.id]);
    for (const row of this.rows) if (ids.has(row.step.parents[0])) ids.add(row.step.id);
    return ids;
  }

  /** Those whose history has the step, with the one on which it was taken first. @param {Step} step */
  branchesThrough(step) {
    const ids = this.descent(step);
    const all = this.branches.filter((branch) => ids.has(branch.id));
    return all.sort((a, b) => Number(b.name === step.branch) - Number(a.name === step.branch));
  }

  /** The steps of each since the last that they share, oldest first. @param {string} left @param {string} right */
  parting(left, right) {
    const sides = [left, right].map((id) => this.history(id).reverse());
    let shared = 0;
    while (shared < sides[0].length && sides[0][shared] === sides[1][shared]) shared++;
    return { base: shared ? sides[0][shared - 1] : null, sides: sides.map((side) => side.slice(shared)) };
  }
}

/** @param {Step} step */
export const nameOf = (step) => `${step.branch}@${step.step}`;

/** @param {Step[]} steps @returns {Usage | null} */
export function usageOf(steps) {
  const all = steps.flatMap((step) => step.tokens ?? []);
  const sum = (/** @type {keyof Usage} */ field) => all.reduce((sum, usage) => sum + usage[field], 0);
  if (!all.length) return null;
  return {
    input_tokens: sum("input_tokens"),
    cached_tokens: sum("cached_tokens"),
    cache_write_tokens: sum("cache_write_tokens"),
    output_tokens: sum("output_tokens"),
  };
}
