// The outline that page.py wrote, and what the reader has done with it. An item is a number; the root is 0.
import { byId } from "./dom.js";

/**
 * @typedef {[source: number, sourcePort: number, target: number, targetPort: number, access: number,
 *   route: number[], label: string]} Edge
 * @typedef {[port: number, x: number][]} Ports
 * @typedef {[rows: number[], centres: number[], waysIn: Ports, waysOut: Ports, edges: Edge[]]} View
 * @typedef {[title: string, rows: [name: string, text: string][]][]} Sections
 * @typedef {object} Pooled  The columns whose cells are positions in the pool.
 * @property {string} look
 * @property {string} phase
 * @property {string} headline
 * @property {string} caption
 * @property {string} name
 * @property {string} label
 * @property {string[]} tags
 * @property {number[]} odd
 * @property {[file: string, line: number, text: string] | null} source
 * @property {Sections} facts
 * @property {View} view
 * @typedef {object} Data
 * @property {unknown[]} pool
 * @property {Record<keyof Pooled | "children" | "calls" | "flops" | "memory" | "forward", number[]>} columns
 * @property {number[]} open
 * @property {number} parameters
 * @property {boolean} complete
 * @property {[item: number, seconds: number][] | null} times
 * @property {[item: number, note: string][] | null} nans
 * @property {[item: number, note: string][] | null} differences
 */

export const FRAME = -1;

/** @type {Data} */
export const data = JSON.parse(byId("data").textContent ?? "");
export const itemCount = data.columns.look.length;
export const parents = new Int32Array(itemCount);
const firstChildren = new Int32Array(itemCount);
for (let item = 0, next = 1; item < itemCount; next += data.columns.children[item++]) {
  firstChildren[item] = next;
  parents.fill(item, next, next + data.columns.children[item]);
}

export const state = {
  open: new Set(data.open),
  /** @type {Map<number, number>} The instance on show, for each repeat that was paged through. */
  pages: new Map(),
  selected: 0,
  /** @type {Uint8Array | null} Which items match the search, or hold a match. */
  found: null,
};

/** @template {keyof Pooled} K @param {K} column @param {number} item */
export function get(column, item) {
  return /** @type {Pooled[K]} */ (data.pool[data.columns[column][item]]);
}

/** @param {number} item */
export function childrenOf(item) {
  return Array.from(
    { length: data.columns.children[item] },
    (_, index) => firstChildren[item] + index,
  );
}

/** @param {number} item */
export function isRepeat(item) {
  return get("look", item) === "repeat";
}

/** @param {number} repeat */
export function pageOf(repeat) {
  let typical = 0;
  while (get("odd", repeat)[typical] === typical) typical++;
  return state.pages.get(repeat) ?? typical;
}

/** The group whose children appear when this one opens. @param {number} item */
export function shownOf(item) {
  return isRepeat(item) ? firstChildren[item] + pageOf(item) : item;
}

/** The box that stands for an item: an instance is drawn as its repeat. @param {number} item */
export function boxOf(item) {
  return item && isRepeat(parents[item]) ? parents[item] : item;
}

/** Open and page through whatever hides an item. @param {number} item */
export function reveal(item) {
  for (let child = item; child; child = parents[child]) {
    const parent = parents[child];
    state.open.add(parent);
    if (isRepeat(parent)) state.pages.set(parent, child - firstChildren[parent]);
  }
}

/** Turn to another instance, with the same groups open in it. @param {number} repeat @param {number} step */
export function turn(repeat, step) {
  const [before, count] = [shownOf(repeat), data.columns.children[repeat]];
  state.pages.set(repeat, (pageOf(repeat) + step + count) % count);
  mirror(before, shownOf(repeat));
}

/** @param {number} model @param {number} copy */
function mirror(model, copy) {
  const models = childrenOf(model);
  for (const child of childrenOf(copy)) {
    const twin = models.find((other) => get("headline", other) === get("headline", child));
    if (twin === undefined || !state.open.has(twin)) state.open.delete(child);
    else if (data.columns.children[child]) {
      state.open.add(child);
      mirror(shownOf(twin), shownOf(child));
    }
  }
}

/** Each item's own amount plus those of the items in it. @param {Iterable<[number, number]>} amounts */
export function summed(amounts) {
  const totals = new Float64Array(itemCount);
  for (const [item, amount] of amounts) totals[item] += amount;
  for (let item = itemCount - 1; item; item--) totals[parents[item]] += totals[item];
  return totals;
}
