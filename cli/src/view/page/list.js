// A list box that has elements only for the rows in sight, so its length costs nothing.

import { el } from "./dom.js";

export const ROW = 26;
const SPARE_ROWS = 6;
/** On each side of the chosen row, these stay in sight. */
const ROWS_AHEAD = 2;

/**
 * @template Item
 * @typedef {{
 *   keyOf(item: Item): string,
 *   draw(item: Item, index: number): HTMLElement,
 *   onChoose(item: Item): void,
 *   overlay?(first: number, end: number): Element,
 * }} Manner
 */

/** @template Item */
export class List {
  /** @type {Item[]} */
  items = [];
  /** @type {Map<string, number>} */
  indexes = new Map();
  /** @type {string | null} */
  chosen = null;
  #sheet = el("div", "");
  #manner;

  /** @param {HTMLElement} element @param {Manner<Item>} manner */
  constructor(element, manner) {
    this.element = Object.assign(element, { role: "listbox", tabIndex: 0 });
    this.#manner = manner;
    element.append(this.#sheet);
    element.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(element);
    // A click needs the same element under the press and the release, and a live graph replaces them.
    this.#sheet.addEventListener("mousedown", (event) => {
      event.preventDefault();
      element.focus();
      this.choose(Math.floor((event.clientY - this.#sheet.getBoundingClientRect().top) / ROW));
    });
  }

  /** That of the chosen item, or -1. */
  get index() {
    return this.indexes.get(this.chosen ?? "") ?? -1;
  }

  get isChosenInSight() {
    const [top, { scrollTop, clientHeight }] = [this.index * ROW, this.element];
    return top + ROW > scrollTop && top < scrollTop + clientHeight;
  }

  /** Keeps what is in sight where it is. @param {Item[]} items */
  set(items) {
    const { scrollTop, clientHeight } = this.element;
    const top = Math.floor(scrollTop / ROW);
    const anchor = this.index >= top && this.index * ROW < scrollTop + clientHeight ? this.index : top;
    const key = anchor < this.items.length ? this.#manner.keyOf(this.items[anchor]) : "";
    this.items = items;
    this.indexes = new Map(items.map((item, index) => [this.#manner.keyOf(item), index]));
    this.#sheet.style.height = `${items.length * ROW}px`;
    const shift = (this.indexes.get(key) ?? anchor) - anchor;
    if (shift) this.element.scrollTop = scrollTop + shift * ROW;
    this.draw();
  }

  /** Marks an item, and brings it into sight. @param {string | null} key */
  show(key) {
    this.chosen = key;
    const [top, { scrollTop, clientHeight }] = [this.index * ROW, this.element];
    const margin = Math.min(ROWS_AHEAD * ROW, Math.max(0, (clientHeight - ROW) / 2));
    const nearest = Math.max(Math.min(scrollTop, top - margin), top + ROW + margin - clientHeight);
    const isFar = Math.abs(nearest - scrollTop) > clientHeight;
    if (top >= 0) this.element.scrollTop = isFar ? top - clientHeight / 2 : nearest;
    this.draw();
  }

  /** As the user's choice. @param {number} index */
  choose(index) {
    const item = this.items[Math.max(0, Math.min(index, this.items.length - 1))];
    if (item === undefined) return;
    this.show(this.#manner.keyOf(item));
    this.#manner.onChoose(item);
  }

  /** Whether it is a key that moves in a list. @param {string} key */
  press(key) {
    const [at, page] = [this.index, Math.max(1, Math.floor(this.element.clientHeight / ROW) - 1)];
    /** @type {Record<string, number | undefined>} */
    const moves = { ArrowDown: at + 1, j: at + 1, ArrowUp: at - 1, k: at - 1, PageDown: at + page, PageUp: at - page, Home: 0, End: Infinity };
    const to = moves[key];
    if (to !== undefined) this.choose(to);
    return to !== undefined;
  }

  draw() {
    const { scrollTop, clientHeight, id } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / ROW) - SPARE_ROWS);
    const end = Math.min(this.items.length, Math.ceil((scrollTop + clientHeight) / ROW) + SPARE_ROWS);
    const rows = this.items.slice(first, end).map((item, offset) => {
      const index = first + offset;
      const row = this.#manner.draw(item, index);
      Object.assign(row.style, { top: `${index * ROW}px`, height: `${ROW}px` });
      const place = { ariaPosInSet: String(index + 1), ariaSetSize: String(this.items.length) };
      return Object.assign(row, place, { id: `${id}-${index}`, role: "option", ariaSelected: String(index === this.index) });
    });
    const overlay = end > first && this.#manner.overlay?.(first, end);
    this.#sheet.replaceChildren(...rows, ...(overlay ? [overlay] : []));
    this.element.setAttribute("aria-activedescendant", this.index >= first && this.index < end ? `${id}-${this.index}` : "");
  }
}
