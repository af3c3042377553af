// A pane that shows one step, or how the files of two differ.

import { hrefOf } from "./address.js";
import { counted, el, fill, number, tinted } from "./dom.js";
import { badge, marks, tokens } from "./marks.js";
import { nameOf, usageOf } from "./model.js";
import { call, messageOf } from "./server.js";
/** @import {Child} from "./dom.js" */
/** @import {Model} from "./model.js" */
/** @import {Block, File, Files, Step} from "./server.js" */

/** A longer text starts folded, and so does a patch once those before it have this much together. */
const OPEN_CHARACTERS = 6000;

/**
 * Its body is made when it is first opened.
 * @param {string} classes @param {Child[]} summary @param {boolean} isOpen @param {() => Node} body
 */
function folding(classes, summary, isOpen, body) {
  const element = el("details", classes, el("summary", "", ...summary), isOpen && body());
  element.open = isOpen;
  if (!isOpen) element.addEventListener("toggle", () => element.append(body()), { once: true });
  return element;
}

/** @param {string} patch */
function diffLines(patch) {
  /** @type {Record<string, string | undefined>} */
  const tones = { "+": "added", "-": "removed", "@": "faint", "\\": "faint", "*": "faint" };
  return el("pre", "diff", ...patch.split("\n").map((line) => el("span", tones[line[0]] ?? "", line)));
}

/** @param {Block} block */
function block({ kind, title, text, lines, diff }) {
  const body = () => el("div", "", text && el("pre", "", text), diff && diffLines(diff));
  if (text.length + (diff?.length ?? 0) <= OPEN_CHARACTERS) return el("div", `block ${kind}`, title && el("b", "", title), body());
  return folding(`block ${kind}`, [`${title || kind} (${counted(lines + (diff?.split("\n").length ?? 0), "line")})`], false, body);
}

/** @param {File} file @param {boolean} isOpen */
function file({ path, change, remarks, insertions, deletions, patch }, isOpen) {
  const counts = [insertions > 0 && el("span", "good", ` +${number(insertions)}`), deletions > 0 && el("span", "bad", ` −${number(deletions)}`)];
  const summary = [el("bdi", "mono", path), el("span", "faint", ` ${change}`), ...counts, ...remarks.flatMap((text) => [" ", badge("warn", text)])];
  return patch ? folding("file", summary, isOpen, () => diffLines(patch)) : el("div", "file", el("p", "", ...summary));
}

/** @param {Files} files */
function files({ count, first, left_out }) {
  let room = OPEN_CHARACTERS;
  const rest = count - first.length;
  return [
    ...first.map((each) => file(each, (room -= each.patch.length) >= 0)),
    rest > 0 && el("p", "faint", `And ${number(rest)} more, which coppice diff lists.`),
    left_out !== null && el("p", "faint", left_out),
  ];
}

export class Pane {
  #model;
  #head = el("div", "head");
  /** What it is to show. @type {{subject: string, key: string, load: () => Promise<Child[]>} | null} */
  #wanted = null;
  #isLoading = false;
  /** What it shows, apart from later notes and steps. While that stays the same, so does the scroll. */
  #subject = "";

  /** @param {HTMLElement} element @param {Model} model */
  constructor(element, model) {
    this.element = element;
    this.#model = model;
    element.append(this.#head);
  }

  /** @param {Step | undefined} step */
  showStep(step) {
    if (!step) return this.#show(["", ""], () => [], async () => []);
    this.#show([step.id, JSON.stringify(step)], () => this.#heading(step), async () => {
      const { blocks, gaps, processes, files: changed } = await call("step", { id: step.id });
      const gap = (/** @type {string} */ text) => block({ kind: "failure", title: "Not captured", text, lines: 1 });
      return [
        ...gaps.map(gap),
        ...blocks.map(block),
        changed.count > 0 && el("h3", "", counted(changed.count, "file")),
        ...files(changed),
        processes.length > 0 && el("h3", "", counted(processes.length, "process", "processes")),
        processes.length > 0 && el("pre", "", processes.map(([pid, name]) => `${name}, pid ${pid}`).join("\n")),
      ];
    });
  }

  /** @param {Step} from @param {Step} to */
  showDifference(from, to) {
    this.#show([`${from.branch} ${to.branch}`, from.id + to.id], () => [el("h2", "", `From ${nameOf(from)} to ${nameOf(to)}`)], async () => {
      const changed = await call("diff", { from: from.id, to: to.id });
      return changed.count || changed.left_out ? files(changed) : [el("p", "faint", "Their files are the same.")];
    });
  }

  /** @param {Step} step */
  #heading(step) {
    const [total, merged] = [usageOf(this.#model.history(step.id)), this.#model.steps.get(step.parents[1])];
    const { tokens: own } = step;
    const { asked, named } = this.#model.asking.get(step.id) ?? {};
    const hits = own && Object.assign(el("meter", ""), { value: own.cached_tokens / Math.max(own.input_tokens, 1), ariaLabel: "Cache hits" });
    return [
      el("h2", "", tinted(el("span", "", nameOf(step)), step.branch), ...marks(step), step.is_files_only && badge("faint", "files only")),
      el("p", "faint", el("code", "", step.id.slice(0, 12)), ` · ${new Date(step.time).toLocaleString()}`),
      named && el("p", "", `Model: ${asked}`, asked !== named && el("span", "faint", `, in place of the agent's ${named}`)),
      own && el("p", "", hits, tokens(own)),
      total && el("p", "faint", `Up to here: ${tokens(total)}`),
      merged && el("p", "", "Merges ", Object.assign(el("a", "", nameOf(merged)), { href: hrefOf({ step: merged.id }) })),
    ];
  }

  /**
   * One call is under way at a time, so a held key asks for only the last of the steps that it passes.
   * @param {[subject: string, key: string]} what @param {() => Child[]} head @param {() => Promise<Child[]>} load
   */
  async #show([subject, key], head, load) {
    if (this.#wanted?.key === key) return;
    this.#wanted = { subject, key, load };
    fill(this.#head, ...head());
    this.element.ariaBusy = "true";
    if (this.#isLoading) return;
    this.#isLoading = true;
    let loaded, body, hasFailed;
    do {
      [loaded, hasFailed] = [this.#wanted, false];
      try {
        body = await loaded.load();
      } catch (error) {
        [body, hasFailed] = [[el("pre", "bad", messageOf(error))], true];
      }
    } while (loaded !== this.#wanted);
    this.#isLoading = false;
    // So it is read again at the next news, as once the daemon is back.
    if (hasFailed) this.#wanted = null;
    const scrollTop = loaded.subject === this.#subject ? this.element.scrollTop : 0;
    this.#subject = loaded.subject;
    Object.assign(fill(this.element, this.#head, ...body), { ariaBusy: "false", scrollTop });
  }
}
