// The outline that data.py wrote, and what the reader has done with it. An item is a number; the root is 0.
import { byId } from "./dom.js";

/**
 * @typedef {[source: number, sourcePort: number, target: number, targetPort: number, access: number,
 *   route: number[], label: string]} Edge
 * @typedef {[port: number, x: number][]} Ports
 * @typedef {[rows: number[], centres: number[], waysIn: Ports, waysOut: Ports, edges: Edge[]]} View
 * @typedef {[op: string, name: string, runs: string, marks: string,
 *   args: [name: string, textOrRead: string | number][], writes: number[],
 *   givesTensor: boolean]} Call
 * @typedef {[item: number, note: string]} Note
 * @typedef {object} Form  What an item can share with its twin in another instance.
 * @property {string} look
 * @property {string} phase
 * @property {string} headline
 * @property {string} caption
 * @property {string} label
 * @property {string[]} tags
 * @property {number[]} odd
 * @property {[file: string, line: number, text: string] | null} source
 * @property {string} type  A module's class.
 * @property {string} parameter  The one that an optimizer is working on.
 * @property {Call | null} call
 * @property {View} view
 * @property {number} children
 * @property {number} reads  How many tensors.
 * @property {number} calls
 * @property {number} flops
 * @property {number} memory
 * @typedef {object} Data
 * @property {unknown[]} pool
 * @property {Record<keyof Form, number[]>} forms  Each cell is a position in the pool.
 * @property {number[]} form  Of each item, as are the next three.
 * @property {string[]} names
 * @property {number[]} forward
 * @property {string[]} bundles
 * @property {Record<number, string>} nodeNames
 * @property {number[]} reads  The tensors that each item reads, one item after another.
 * @property {import("./tensors.js").Tensors} tensors
 * @property {number[]} open
 * @property {number} parameters
 * @property {boolean} complete
 * @property {boolean} isRenumbered  Whether `extract` and `patch` know its calls by other names.
 * @property {[item: number, seconds: number][]} [times]
 * @property {Note[]} [nans]
 * @property {Note[]} [differences]
 * @property {"first" | "second"} [drawn]  Which of the diff's graphs this is.
 * @property {import("./report.js").Report} [report]
 */

export const FRAME = -1;

/** @type {Data} */
export const data = JSON.parse(byId("data").textContent ?? "");
export const itemCount = data.form.length;

/** @template {keyof Form} K @param {K} field @param {number} item */
export function get(field, item) {
  return /** @type {Form[K]} */ (data.pool[data.forms[field][data.form[item]]]);
}

/** One field of every item. @param {"children" | "reads" | "flops" | "memory"} field */
export function columnOf(field) {
  const byForm = data.forms[field].map((cell) => Number(data.pool[cell]));
  const column = new Float64Array(itemCount);
  for (let item = 0; item < itemCount; item++) column[item] = byForm[data.form[item]];
  return column;
}

export const parents = new Int32Array(itemCount);
const firstChildren = new Int32Array(itemCount);
const childCounts = columnOf("children");
for (let item = 0, next = 1; item < itemCount; item++) {
  firstChildren[item] = next;
  for (const end = next + childCounts[item]; next < end; next++) parents[next] = item;
}

/** Where the reader is. The page's address holds it. */
export const state = {
  open: new Set(data.open),
  /** @type {Map<number, number>} The instance on show, for each repeat that was paged through. */
  pages: new Map(),
  selected: 0,
  overlay: "",
  query: "",
  /** @type {number[]} The tensor being followed, or the several on an edge. */
  followed: [],
};

/** @param {number} item */
export function childrenOf(item) {
  return Array.from({ length: childCounts[item] }, (_, index) => firstChildren[item] + index);
}

/** Calls `visit` on each child, in the order they ran. @param {number} item @param {(child: number) => void} visit */
export function eachChild(item, visit) {
  const end = firstChildren[item] + childCounts[item];
  for (let child = firstChildren[item]; child < end; child++) visit(child);
}

/** Whether it is the group, or anywhere in it. @param {number} item @param {number} group */
export function isWithin(item, group) {
  let outer = item;
  while (outer > group) outer = parents[outer];
  return outer === group;
}

/** 1 for the group and each item in it. At each depth, those are numbered in a row. @param {number} group */
export function membership(group) {
  const inside = new Uint8Array(itemCount);
  for (let [start, end] = [group, group + 1]; start < end; ) {
    inside.fill(1, start, end);
    [start, end] = [firstChildren[start], firstChildren[end - 1] + childCounts[end - 1]];
  }
  return inside;
}

/** The innermost item that passes the test, from this one outward, or 0. @param {number} item @param {(item: number) => unknown} test */
export function nearest(item, test) {
  let outer = item;
  while (outer && !test(outer)) outer = parents[outer];
  return outer;
}

/** Compares two items by when they began. @param {number} a @param {number} b */
export function byTime(a, b) {
  let [x, y] = [a, b];
  while (x !== y && parents[x] !== parents[y]) {
    if (x > y) x = parents[x];
    else y = parents[y];
  }
  return x - y || a - b;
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

/** Which of its parent's children it is. @param {number} item */
export function positionOf(item) {
  return item - firstChildren[parents[item]];
}

/** The group whose children appear when this one opens. @param {number} item */
export function shownOf(item) {
  return isRepeat(item) ? firstChildren[item] + pageOf(item) : item;
}

/** The box that stands for an item: an instance is drawn as its repeat. @param {number} item */
export function boxOf(item) {
  return item && isRepeat(parents[item]) ? parents[item] : item;
}

/** Whether an open repeat shows another instance than the one it is in. @param {number} item */
export function isPagedAway(item) {
  const isOtherInstance = (/** @type {number} */ inner) =>
    isRepeat(parents[inner]) && state.open.has(parents[inner]) && shownOf(parents[inner]) !== inner;
  return nearest(item, isOtherInstance) > 0;
}

/** Open and page through whatever hides an item. @param {number} item */
export function reveal(item) {
  for (let child = item; child; child = parents[child]) {
    const parent = parents[child];
    if (isRepeat(parent) && shownOf(parent) !== child) state.pages.set(parent, positionOf(child));
    state.open.add(boxOf(parent));
  }
}

/** Turn to another instance, with the same groups open and the same box selected. @param {number} repeat @param {number} step */
export function turn(repeat, step) {
  const [before, count] = [shownOf(repeat), childCounts[repeat]];
  state.pages.set(repeat, (pageOf(repeat) + step + count) % count);
  const twins = new Map([[before, shownOf(repeat)]]);
  mirror(before, shownOf(repeat), twins);
  const kept = nearest(state.selected, (item) => twins.has(item));
  state.selected = twins.get(kept) ?? shownOf(repeat);
}

/** @param {number} model @param {number} copy @param {Map<number, number>} twins  Gets each box of the model, with the copy's. */
function mirror(model, copy, twins) {
  const models = childrenOf(model);
  /** Layers differ in their numbers, and repeats in their counts. @param {number} item */
  const kindOf = (item) => get("look", item) + get("headline", item).replace(/\d+/g, "");
  for (const child of childrenOf(copy)) {
    const twin = models.find((other) => !twins.has(other) && kindOf(other) === kindOf(child));
    state.open.delete(child);
    if (twin === undefined) continue;
    twins.set(twin, child);
    if (!state.open.has(twin) || !childCounts[child]) continue;
    state.open.add(child);
    if (isRepeat(child)) state.pages.set(child, Math.min(pageOf(twin), childCounts[child] - 1));
    twins.set(shownOf(twin), shownOf(child));
    mirror(shownOf(twin), shownOf(child), twins);
  }
}

/** Each item's own amount plus those of the items in it. @param {Iterable<[number, number]>} amounts */
export function summed(amounts) {
  const totals = new Float64Array(itemCount);
  for (const [item, amount] of amounts) totals[item] += amount;
  for (let item = itemCount - 1; item; item--) totals[parents[item]] += totals[item];
  return totals;
}
