// The small labels that a step or a branch has wherever it appears.

import { counted, el, number, tinted } from "./dom.js";
/** @import {Branch, Step, Usage} from "./server.js" */

/** @param {string} tone @param {string} text */
export const badge = (tone, text) => el("span", `badge ${tone}`, text);

/** So much of a name's end is never cut, since that is where the runs of a job differ. */
const KEPT_CHARACTERS = 14;

/** A name in its branch's colour, which is cut in the middle where it doesn't fit. @param {string} classes @param {string} text @param {string} branch */
export function named(classes, text, branch) {
  const parts = text.length > KEPT_CHARACTERS ? [el("span", "", text.slice(0, -KEPT_CHARACTERS)), text.slice(-KEPT_CHARACTERS)] : [text];
  return tinted(el("span", `${classes} cut`, ...parts), branch);
}

/** @param {string} name */
export const branchBadge = (name) => named("badge", name, name);

/** @param {Branch} branch */
export const stateBadge = ({ state, has_work, is_halted }) =>
  state === "paused" ? badge("warn", "paused") : is_halted ? badge("warn", "halted") : (state === "busy" || has_work) && badge("info", "working");

/** @param {number} reward @param {string} label */
export const rewardBadge = (reward, label = "reward ") => badge(reward > 0 ? "good" : "faint", label + number(reward));

/** @param {Step} step */
export function marks({ failure, refusals, complete, is_files_only, is_culprit, reward, notes }) {
  return [
    failure !== null && badge("faint", failure),
    refusals > 0 && badge("bad", refusals > 1 ? `${number(refusals)} refused` : "refused"),
    !complete && !is_files_only && badge("warn", "incomplete"),
    is_culprit && badge("bad", "culprit"),
    reward !== null ? rewardBadge(reward) : notes > Number(is_culprit) && badge("info", "note"),
  ];
}

/** @param {Usage} usage */
export function tokens({ input_tokens, cached_tokens, cache_write_tokens, output_tokens }) {
  const share = ((100 * cached_tokens) / Math.max(input_tokens, 1)).toFixed(1);
  const written = cache_write_tokens ? `, ${number(cache_write_tokens)} written to the cache` : "";
  return `${counted(input_tokens, "token")} in (${share}% cached${written}), ${number(output_tokens)} out`;
}
