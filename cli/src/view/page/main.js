// Joins the panes, keeps them up with the store, and takes the keys.

import * as actions from "./actions.js";
import * as address from "./address.js";
import { Branches } from "./branches.js";
import { Comparison } from "./compare.js";
import { Pane } from "./details.js";
import { byId, counted, el, fill } from "./dom.js";
import { Finder } from "./find.js";
import { Graph } from "./graph.js";
import { JobTable } from "./job.js";
import { Model } from "./model.js";
import { call, inOurWords, messageOf } from "./server.js";
/** @import {Done} from "./actions.js" */
/** @import {Place} from "./address.js" */
/** @import {Rollback, Step} from "./server.js" */

const PAUSE_MS = 200;
const TOAST_MS = 10_000;

const [fold, discarded] = ["fold", "discarded"].map((id) => byId(id, HTMLInputElement));
const [overview, comparing, jobView, toast] = ["overview", "comparison", "job", "toast"].map((id) => byId(id, HTMLElement));
const order = byId("order", HTMLSelectElement);
const button = (/** @type {string} */ id) => byId(id, HTMLButtonElement);

const model = new Model();
const chosen = () => model.steps.get(graph.list.chosen ?? "");
/** The branch that the buttons act on. */
const followed = () => model.branches.find((branch) => branch.name === branches.list.chosen);

const graph = new Graph(byId("graph", HTMLElement), model, chooseStep);
const branches = new Branches(byId("branches", HTMLElement), model, (branch) => choose(branch.id, branch.name, true));
const pane = new Pane(byId("step", HTMLElement), model);
const comparison = new Comparison(model, notePlace);
const job = new JobTable(model, notePlace);
const finder = new Finder(model, chosen, (step) => {
  if (overview.hidden) address.go({ ...settings(), step: step.id });
  chooseStep(step);
});

/** Whether the choice moves along with the followed branch. */
let isLive = false;
let toastTimer = 0;
/** Has the next poll bring the rows even if the store is as it was. */
let wantsRows = true;
/** Where the address leads, until the rows for that have come. @type {Place | null} */
let destination = address.current();

/** @returns {Place} */
const settings = () => ({ fold: fold.checked ? "1" : "", discarded: discarded.checked ? "1" : "", order: order.value === "name" ? "" : order.value });

function notePlace() {
  const place =
    !comparing.hidden ? { left: comparison.ends[0], right: comparison.ends[1], row: comparison.list.chosen ?? "" }
    : !jobView.hidden ? { job: job.name, run: job.list.chosen ?? "" }
    : { step: isLive ? "" : (graph.list.chosen ?? ""), branch: branches.list.chosen ?? "" };
  address.amend({ ...place, ...settings() });
}

/** @param {string} id @param {string | null} branch @param {boolean} movesAlong */
function choose(id, branch, movesAlong) {
  // The user's own choice overtakes one that waits for news.
  [isLive, destination] = [movesAlong, null];
  graph.show(id);
  if (branch !== branches.list.chosen) branches.list.show(branch);
  showChoice();
  notePlace();
}

/** @param {Step | undefined} step */
function chooseStep(step) {
  if (step) choose(step.id, model.branchFor(step, followed())?.name ?? null, false);
}

/** How to take back the last rollback of a branch that was made here. It outlasts a reload. @param {string} branch @returns {Rollback | null} */
const undoOf = (branch) => JSON.parse(sessionStorage.getItem(`undo ${branch}`) ?? "null");

function showChoice() {
  const [step, branch] = [chosen(), followed()];
  pane.showStep(step);
  fill(byId("following", HTMLElement), branch && `on ${branch.name}`);
  button("fork").disabled = !step;
  button("rollback").disabled = !step || !actions.movable(model, step).length;
  button("undo").hidden = !branch || !undoOf(branch.name);
  button("resume").hidden = !branch?.is_halted && branch?.state !== "paused";
  button("say").disabled = !step || !actions.listeners(model).length;
  button("compare").disabled = !step || actions.ends(model).length < 2;
}

/** @param {Place} place */
function arrive(place) {
  const { step: id = "", left, right } = place;
  const isWanted = (/** @type {string | undefined} */ id) => model.steps.has(id ?? "") && !model.rows.some((row) => row.step.id === id);
  const needsDiscarded = Boolean(place.discarded) || isWanted(id);
  if (needsDiscarded !== discarded.checked) {
    [discarded.checked, wantsRows, destination] = [needsDiscarded, true, { ...place, discarded: needsDiscarded ? "1" : "" }];
    return;
  }
  [fold.checked, order.value] = [Boolean(place.fold), place.order || "name"];
  graph.isFolded = fold.checked;
  graph.update();
  branches.update(order.value);
  [comparing.hidden, jobView.hidden] = [!(left && right), !place.job];
  overview.hidden = !(comparing.hidden && jobView.hidden);
  if (left && right) return comparison.open([left, right], place.row);
  if (place.job) return job.open(place.job, place.run);

  const [step, branch] = [model.steps.get(id), model.branches.find(({ name }) => name === place.branch)];
  if (id && !step) tell("That step is no longer in the store.");
  if (step) choose(id, model.branchFor(step, branch)?.name ?? null, false);
  else chooseLatest(branch);
  graph.list.element.focus();
}

/** @param {{id: string, name: string} | undefined} [wanted] */
function chooseLatest(wanted) {
  const time = (/** @type {{id: string}} */ { id }) => Date.parse(model.steps.get(id)?.time ?? "");
  const branch = wanted ?? model.branches.toSorted((a, b) => time(b) - time(a)).at(0);
  choose(branch?.id ?? model.rows.at(0)?.step.id ?? "", branch?.name ?? null, Boolean(branch));
}

/** @param {boolean} isCurrent Whether the news was asked for after all that the user has done. */
function update(isCurrent) {
  const wasInSight = graph.list.isChosenInSight;
  graph.update();
  branches.update(order.value);
  fill(byId("counts", HTMLElement), `${counted(model.rows.length, "step")}, ${counted(model.branches.length, "branch", "branches")}`);
  byId("empty", HTMLElement).hidden = model.rows.length > 0;
  if (destination && isCurrent) {
    const place = destination;
    destination = null;
    return arrive(place);
  }
  if (destination) return;
  if (!comparing.hidden) return comparison.update();
  if (!jobView.hidden) return job.update();

  const branch = followed();
  if (graph.list.index < 0) return chooseLatest(branch);
  if (!isLive || !branch || branch.id === graph.list.chosen) return showChoice();
  // A user who has scrolled is reading, and stays where they are.
  if (wasInSight && !pane.element.scrollTop && !scrollY) return choose(branch.id, branch.name, true);
  isLive = false;
  showChoice();
  notePlace();
}

/** @param {string} remark */
function remarkOnConnection(remark) {
  const connection = byId("connection", HTMLElement);
  if (connection.textContent !== remark) connection.textContent = remark;
}

async function poll() {
  const started = performance.now();
  try {
    if (document.hidden && model.version) return;
    const wasRunning = model.isDaemonRunning;
    const asked = call("graph", { version: model.version, with_discarded: discarded.checked, wants_rows: wantsRows });
    wantsRows = false;
    const news = await asked;
    model.take(news);
    if (news.rows || wasRunning !== news.is_daemon_running) update(!wantsRows);
    if (news.is_fresh) finder.restart();
    else if (news.nodes.length) finder.extend();
    remarkOnConnection(news.is_daemon_running ? "" : "The daemon has stopped.");
    button("start").hidden = news.is_daemon_running;
  } catch (error) {
    wantsRows = true;
    remarkOnConnection(messageOf(error));
  } finally {
    // Where news is costly it comes less often, so that watching doesn't slow the runs.
    setTimeout(poll, Math.min(PAUSE_MS + 3 * (performance.now() - started), 5000));
  }
}

/** @param {string} text @param {Node | false} [control] */
function tell(text, control) {
  fill(toast, inOurWords(text.trim()), control);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(toast), TOAST_MS * text.trim().split("\n").length);
}

/** Goes on to follow the branch that it was done to. @param {Promise<Done | null>} action */
async function act(action) {
  const done = await action.catch((error) => void tell(messageOf(error)));
  if (!done) return;
  const { told, branch, undo } = done;
  if (undo !== undefined) sessionStorage.setItem(`undo ${branch}`, JSON.stringify(undo));
  tell(told, Boolean(undo) && Object.assign(el("button", "", "Undo"), { onclick: () => takeBack(branch) }));
  [destination, wantsRows] = [{ ...settings(), branch }, true];
}

/** @param {string} branch */
function takeBack(branch) {
  const undo = undoOf(branch);
  if (undo) act(call("rollback", undo).then(({ told }) => ({ told, branch, undo: null })));
}

for (const name of /** @type {const} */ (["fork", "rollback", "say"])) {
  button(name).onclick = () => {
    const step = chosen();
    if (step) act(actions[name](model, step, followed()?.name ?? null));
  };
}
button("undo").onclick = () => takeBack(followed()?.name ?? "");
button("resume").onclick = () => {
  const branch = followed()?.name ?? "";
  act(call("resume", { branch }).then((told) => ({ told, branch })));
};
button("start").onclick = () => call("start", {}).catch((error) => tell(messageOf(error)));

/** @param {string[] | null | undefined} ends */
const compare = (ends) => ends && address.go({ ...settings(), left: ends[0], right: ends[1] });
button("compare").onclick = async () => {
  const step = chosen();
  compare(step && (await actions.compare(model, step, followed()?.name ?? null)));
};
button("compare-runs").onclick = async () => compare(job.choice && (await actions.compareRuns(job.choice, (name) => job.shortened(name))));
button("show-run").onclick = () => address.go({ ...settings(), step: job.choice?.run.step.id });
const goBack = () => address.back(settings());
button("back").onclick = button("leave-job").onclick = goBack;
button("show-keys").onclick = () => new actions.Form("keys").ask(async () => null);

discarded.onchange = () => {
  wantsRows = true;
  notePlace();
};
order.onchange = () => {
  branches.update(order.value);
  notePlace();
};
fold.onchange = () => {
  graph.isFolded = fold.checked;
  graph.update();
  notePlace();
};
finder.field.addEventListener("keydown", (event) => {
  if (event.key === "Enter" || event.key === "Escape") graph.list.element.focus();
});
// A link within the page keeps the settings, and is a step for Back.
document.addEventListener("click", (event) => {
  const link = event.target instanceof Element && event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  address.go({ ...settings(), ...Object.fromEntries(new URLSearchParams(link.hash.slice(1))) });
});

/** The step after the chosen one, on the followed branch if that goes on from there. */
function nextStep() {
  const id = graph.list.chosen ?? "";
  return model.history(followed()?.id ?? "").find((step) => step.parents[0] === id) ?? model.children.get(id)?.at(-1)?.step;
}

/** @param {string} id */
const clicking = (id) => () => void (button(id).hidden || button(id).click());

/** @type {Record<string, (() => void) | undefined>} */
const overviewKeys = {
  ArrowLeft: () => chooseStep(model.steps.get(chosen()?.parents[0] ?? "")),
  ArrowRight: () => chooseStep(nextStep()),
  "[": () => branches.list.press("ArrowUp"),
  "]": () => branches.list.press("ArrowDown"),
  "/": () => finder.field.select(),
  n: () => finder.move(1),
  N: () => finder.move(-1),
  f: clicking("fork"),
  r: clicking("rollback"),
  u: clicking("undo"),
  s: clicking("say"),
  c: clicking("compare"),
  z: () => fold.click(),
  d: () => discarded.click(),
};
/** @type {typeof overviewKeys} */
const jobKeys = { c: clicking("compare-runs"), g: clicking("show-run") };

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  // On some keyboards a bracket takes AltGr, which shows as both Ctrl and Alt.
  const isChord = event.metaKey || event.ctrlKey !== event.altKey;
  if (isChord || !(target instanceof Element) || target.closest("dialog, select, input[type=search]")) return;
  /** @type {[{press(key: string): boolean}, typeof overviewKeys]} */
  const [list, keys] =
    !comparing.hidden ? [comparison.list, {}]
    : !jobView.hidden ? [job.list, jobKeys]
    : [target === branches.list.element ? branches.list : graph.list, overviewKeys];
  const perform =
    key === "?" ? clicking("show-keys")
    : key === "Escape" ? () => (toast.textContent ? fill(toast) : overview.hidden && goBack())
    : keys[key];
  perform?.();
  // In a pane of text, the arrows scroll it.
  if (perform || ((!target.closest("article") || key.length === 1) && list.press(key))) event.preventDefault();
});

address.listen(arrive);
discarded.checked = Boolean(destination.discarded);
graph.list.element.focus();
poll();
