// The page's place, kept in its address so that Back, a reload and a link all lead there.

/** @typedef {Record<string, string | undefined>} Place */

/** A browser takes only so many changes in a row. After these, each waits until the user rests. */
const MOST_AT_ONCE = 40;
const SPAN_MS = 30_000;
const DELAY_MS = 400;

/** The times of the latest changes. @type {number[]} */
let changes = [];
let timer = 0;
/** @type {(() => void) | null} */
let pending = null;

/** @param {Place} place */
export const hrefOf = (place) => `#${new URLSearchParams(Object.entries(place).flatMap(([name, value]) => (value ? [[name, value]] : [])))}`;

/** @returns {Place} */
export const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function flush() {
  clearTimeout(timer);
  pending?.();
  pending = null;
}

/** For a move within one view, which Back passes over. @param {Place} place */
export function amend(place) {
  clearTimeout(timer);
  pending = () => history.replaceState(history.state, "", hrefOf(place));
  changes = changes.filter((time) => performance.now() - time < SPAN_MS);
  if (changes.length >= MOST_AT_ONCE) return void (timer = setTimeout(flush, DELAY_MS));
  changes.push(performance.now());
  flush();
}

/** @type {(place: Place) => void} */
let arrive = () => {};

/** @param {Place} place */
export function go(place) {
  flush();
  history.pushState("inner", "", hrefOf(place));
  arrive(place);
}

/** To the view before, or from a link to `otherwise`. @param {Place} otherwise */
export function back(otherwise) {
  flush();
  if (history.state === "inner") history.back();
  else go(otherwise);
}

/** @param {(place: Place) => void} listener Is given each place that the user goes to. */
export function listen(listener) {
  arrive = listener;
  onpopstate = () => {
    pending = null;
    arrive(current());
  };
}
