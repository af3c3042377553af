// A pane that shows one step, or how the files of two differ.

import { counted, el, fill, number, tinted } from "./dom.js";
import { marks, tokens } from "./marks.js";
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

/** @param {Block} block */
function block({ kind, title, text, lines }) {
  if (text.length <= OPEN_CHARACTERS) return el("div", `block ${kind}`, title && el("b", "", title), el("pre", "", text));
  return folding(`block ${kind}`, [`${title || kind} (${counted(lines, "line")})`], false, () => el("pre", "", text));
}

/** @param {File} file @param {boolean} isOpen */
function file({ path, change, insertions, deletions, patch }, isOpen) {
  /** @type {Record<string, string | undefined>} */
  const tones = { "+": "added", "-": "removed", "@": "faint" };
  const counts = [insertions > 0 && el("span", "good", ` +${number(insertions)}`), deletions > 0 && el("span", "bad", ` −${number(deletions)}`)];
  const lines = () => el("pre", "", ...patch.split("\n").map((line) => el("span", tones[line[0]] ?? "", line)));
  return folding("file", [el("bdi", "mono", path), el("span", "faint", ` ${change}`), ...counts], isOpen, lines);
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
  /** What it is to show. @type {{key: string, load: () => Promise<Child[]>} | null} */
  #wanted = null;
  #isLoading = false;

  /** @param {HTMLElement} element @param {Model} model */
  constructor(element, model) {
    this.element = element;
    this.#model = model;
    element.append(this.#head);
  }

  /** @param {Step | undefined} step */
  showStep(step) {
    if (!step) return this.#show("", [], async () => []);
    this.#show(JSON.stringify(step), this.#heading(step), async () => {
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
    this.#show(from.id + to.id, [el("h2", "", `From ${nameOf(from)} to ${nameOf(to)}`)], async () => {
      const changed = await call("diff", { from: from.id, to: to.id });
      return changed.count || changed.left_out ? files(changed) : [el("p", "faint", "Their files are the same.")];
    });
  }

  /** @param {Step} step */
  #heading(step) {
    const [total, merged] = [usageOf(this.#model.history(step.id)), this.#model.steps.get(step.parents[1])];
    const { tokens: own } = step;
    const hits = own && Object.assign(el("meter", ""), { value: own.cached_tokens / Math.max(own.input_tokens, 1), ariaLabel: "Cache hits" });
    return [
      el("h2", "", tinted(el("span", "", nameOf(step)), step.branch), ...marks(step)),
      el("p", "faint", el("code", "", step.id.slice(0, 12)), ` · ${new Date(step.time).toLocaleString()}`),
      own && el("p", "", hits, tokens(own)),
      total && el("p", "faint", `Up to here: ${tokens(total)}`),
      merged && el("p", "", "Merges ", Object.assign(el("a", "", nameOf(merged)), { href: `#${merged.id}` })),
    ];
  }

  /**
   * One call is under way at a time, so a held key asks for only the last of the steps that it passes.
   * @param {string} key @param {Child[]} head @param {() => Promise<Child[]>} load
   */
  async #show(key, head, load) {
    if (this.#wanted?.key === key) return;
    this.#wanted = { key, load };
    fill(this.#head, ...head);
    this.element.ariaBusy = "true";
    if (this.#isLoading) return;
    this.#isLoading = true;
    let loaded, body;
    do {
      loaded = this.#wanted;
      body = await loaded.load().catch((error) => [el("pre", "bad", messageOf(error))]);
    } while (loaded !== this.#wanted);
    this.#isLoading = false;
    Object.assign(fill(this.element, this.#head, ...body), { ariaBusy: "false", scrollTop: 0 });
  }
}
