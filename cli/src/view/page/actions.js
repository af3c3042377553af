// The forms that fork, roll back, say and compare.

import { byId, fill } from "./dom.js";
import { nameOf } from "./model.js";
import { call, messageOf } from "./server.js";
/** @import {Model, Run} from "./model.js" */
/** @import {Rollback, Step} from "./server.js" */

/** @typedef {{told: string, branch: string, undo?: Rollback | null}} Done */

export class Form {
  #dialog;
  #form;

  /** @param {string} name */
  constructor(name) {
    this.#dialog = byId(`${name}-dialog`, HTMLDialogElement);
    this.#form = /** @type {HTMLFormElement} */ (this.#dialog.firstElementChild);
    this.#form.reset();
    this.title = byId(`${name}-title`, HTMLElement);
  }

  /** @param {string} name */
  field(name) {
    return /** @type {HTMLInputElement} */ (this.#form.elements.namedItem(name));
  }

  /** @param {string} name @param {[label: string, value: string][]} choices @param {string | undefined} chosen */
  offer(name, choices, chosen) {
    fill(this.field(name), ...choices.map(([label, value]) => new Option(label, value, false, value === chosen)));
  }

  /**
   * It stays open, with all that was typed, while `send` fails.
   * @template T
   * @param {() => Promise<T>} send
   * @returns {Promise<T | null>} Null if it was cancelled.
   */
  ask(send) {
    const [dialog, form, alert] = [this.#dialog, this.#form, this.#form.querySelector("[role=alert]")];
    alert?.replaceChildren();
    dialog.showModal();
    return new Promise((resolve) => {
      let isSending = false;
      form.onreset = () => dialog.close();
      dialog.oncancel = (event) => void (isSending && event.preventDefault());
      dialog.onclose = () => void (dialog.open || isSending || resolve(null));
      form.onkeydown = (event) => {
        if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.target instanceof HTMLButtonElement) return;
        event.preventDefault();
        form.requestSubmit();
      };
      form.onsubmit = async (event) => {
        event.preventDefault();
        if (isSending) return;
        isSending = true;
        try {
          const outcome = await send();
          dialog.close();
          resolve(outcome);
        } catch (error) {
          alert?.replaceChildren(messageOf(error));
        }
        isSending = false;
      };
    });
  }
}

/** @param {{name: string}[]} branches @returns {[string, string][]} */
const byName = (branches) => branches.map(({ name }) => [name, name]);

/** The branches that can go back to a step, or forward to it: all that began as it did. @param {Model} model @param {Step} step */
export const movable = (model, step) => model.branchesThrough(model.history(step.id).at(-1) ?? step);

/**
 * The field is required, so nothing is done to a branch that the user isn't following unless they name it.
 * @param {Form} form @param {{name: string}[]} branches @param {string | null} followed
 */
function offerBranches(form, branches, followed) {
  const chosen = branches.find((branch) => branch.name === followed)?.name;
  form.offer("branch", chosen ? byName(branches) : [["Choose one", ""], ...byName(branches)], chosen ?? "");
}

/** @param {Model} model */
export const listeners = (model) => model.branches.filter((branch) => branch.has_agent || branch.is_session);

/** The ends of all lines: each branch, and each abandoned step that nothing follows. @param {Model} model */
export function ends(model) {
  const loose = model.rows.filter(({ step, isAbandoned }) => isAbandoned && !model.children.has(step.id));
  return [
    ...model.branches.map(({ name, id }) => ({ label: name, value: name, id })),
    ...loose.map(({ step }) => ({ label: `${nameOf(step)} (abandoned, ${step.id.slice(0, 12)})`, value: step.id, id: step.id })),
  ];
}

/** @param {Model} model @param {Step} step @param {string | null} followed @returns {Promise<Done | null>} */
export function fork(model, step, followed) {
  const [form, all] = [new Form("fork"), model.branchesThrough(step)];
  const through = all.find((branch) => branch.name === followed) ?? all.at(0);
  const [stem, taken] = [through?.name ?? step.branch, new Set(model.branches.map((branch) => branch.name))];
  let number = 1;
  while (taken.has(`${stem}-fork-${number}`)) number++;
  form.title.textContent = `Fork ${stem}@${step.step}`;
  form.field("name").value = `${stem}-fork-${number}`;
  form.field("name").select();
  form.field("say").parentElement?.toggleAttribute("hidden", !step.has_agent && !through?.is_session);
  form.field("files_only").checked = step.is_files_only;
  return form.ask(async () => {
    const [name, say, files_only] = [form.field("name").value, form.field("say").value, form.field("files_only").checked];
    return { told: await call("fork", { id: step.id, through: through && [through.name, step.step], name, say, files_only }), branch: name };
  });
}

/** @param {Model} model @param {Step} step @param {string | null} followed @returns {Promise<Done | null>} */
export function rollback(model, step, followed) {
  const form = new Form("rollback");
  form.title.textContent = `Roll back to ${nameOf(step)}`;
  offerBranches(form, movable(model, step), followed);
  form.field("files_only").checked = step.is_files_only;
  return form.ask(async () => {
    const [branch, files_only] = [form.field("branch").value, form.field("files_only").checked];
    return { ...(await call("rollback", { id: step.id, branch, files_only })), branch };
  });
}

/** @param {Model} model @param {Step} _ @param {string | null} followed @returns {Promise<Done | null>} */
export function say(model, _, followed) {
  const form = new Form("say");
  offerBranches(form, listeners(model), followed);
  return form.ask(async () => {
    const branch = form.field("branch").value;
    return { told: await call("say", { branch, text: form.field("text").value }), branch };
  });
}

/**
 * It suggests the best other run of the same task on the left.
 * @param {{run: Run, rivals: Run[]}} choice @param {(name: string) => string} shortened
 */
export function compareRuns({ run, rivals }, shortened) {
  const form = new Form("compare");
  const choices = [run, ...rivals].map(({ step, reward }) => /** @type {[string, string]} */ ([`${shortened(step.branch)}, reward ${reward}`, step.id]));
  form.offer("left", choices, rivals[0].step.id);
  form.offer("right", choices, run.step.id);
  return form.ask(async () => [form.field("left").value, form.field("right").value]);
}

/**
 * It suggests the step's own line on the right, and on the left the nearest other.
 * @param {Model} model @param {Step} step @param {string | null} followed
 */
export function compare(model, step, followed) {
  const [form, all, below] = [new Form("compare"), ends(model), model.descent(step)];
  const near = all.filter((end) => below.has(end.id));
  const own = near.find((end) => end.value === followed) ?? near.find((end) => end.value === step.branch) ?? near.at(0);
  const others = all.filter((end) => end !== own);
  const parting = model.history(own?.id ?? step.id).find(({ id }) => (model.children.get(id)?.length ?? 0) > 1 || others.some((end) => end.id === id));
  const kin = parting && model.descent(parting);
  const choices = all.map(({ label, value }) => /** @type {[string, string]} */ ([label, value]));
  const source = parting && others.find((end) => end.value === parting.branch && kin?.has(end.id));
  form.offer("left", choices, (source ?? others.find((end) => kin?.has(end.id)) ?? others.at(0))?.value);
  form.offer("right", choices, own?.value);
  return form.ask(async () => [form.field("left").value, form.field("right").value]);
}
