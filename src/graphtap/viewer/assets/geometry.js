// Where everything is. Each group was laid out with its children closed; here it is stretched around those that are open.
import { textWidth } from "./dom.js";
import { childrenOf, FRAME, get, isRepeat, pageOf, shownOf, state } from "./model.js";
import { isStep } from "./names.js";
import { readingOf } from "./overlays.js";
import { placeReading } from "./report.js";

/**
 * @typedef {import("./model.js").Edge} Edge
 * @typedef {[x: number, y: number]} Point
 * @typedef {{ text: string, font: "headline" | "code" | "caption" | "tag" | "pager", x: number, width: number }} Word
 * @typedef {{ edge: Edge, points: Point[], hasTip: boolean }} Wire
 * @typedef {object} Box  Its `x` and `y` are within its parent. All else is within itself.
 * @property {number} item
 * @property {number} x
 * @property {number} y
 * @property {number} width
 * @property {number} height
 * @property {number} anchor  The point of it that stands where the layout put its centre.
 * @property {Word[]} words
 * @property {Box[]} children
 * @property {Wire[]} wires
 * @property {Map<number, number>} waysIn
 * @property {Map<number, number>} waysOut
 * @typedef {{ at: number, left: number, right: number }} Slot
 */

// As in layout.py.
export const ROW = 28;
const GAP = 25;
const HEADER = 30;
const SPACE = 20;
const PADDING = 16;
const CODE_LOOKS = ["op", "aten", "check", "extension"];

/** @param {number} item @param {boolean} isOpen */
function wordsOf(item, isOpen) {
  /** @type {Word[]} */
  const words = [];
  let x = get("children", item) ? 25 : 13;
  /** @param {string} text @param {Word["font"]} font */
  const add = (text, font) => {
    const width = font === "pager" ? 18 : textWidth(text, font) + (font === "tag" ? 12 : 0);
    if (text) words.push({ text, font, x, width });
    if (text) x += width + (font === "pager" ? 2 : 7);
  };
  add(get("headline", item), CODE_LOOKS.includes(get("look", item)) ? "code" : "headline");
  const isPaged = isOpen && isRepeat(item);
  add((!isPaged && (readingOf(item) || placeReading(item))) || get("caption", item), "caption");
  if (isPaged) {
    // Whatever varies with the instance comes after the arrows, so that they do not move.
    const [shown, page] = [shownOf(item), pageOf(item)];
    add("previous", "pager");
    add("next", "pager");
    const number = `${page + 1} of ${get("children", item)}`;
    const name = get("parameter", shown) || (isStep(shown) ? "" : get("headline", shown));
    const reading = readingOf(shown) || placeReading(shown);
    add([name || number, reading].filter(Boolean).join(" · "), "caption");
    if (get("odd", item).includes(page)) add("this one differs", "tag");
    else if (get("odd", item).length) add(get("tags", item)[0], "tag");
  } else if (!isOpen) for (const tag of get("tags", item)) add(tag, "tag");
  return { words, width: x + (get("look", item) === "state" ? 12 : 6) };
}

/** @param {number} item @returns {Box} */
export function measure(item) {
  const isOpen = state.open.has(item) && get("children", item) > 0;
  const { words, width } = item ? wordsOf(item, isOpen) : { words: [], width: 0 };
  const empty = { children: [], wires: [], waysIn: new Map(), waysOut: new Map() };
  const box = { item, x: 0, y: 0, width, height: ROW, anchor: width / 2, words, ...empty };
  if (isOpen) arrange(box);
  return box;
}

/** @param {Box} box */
function arrange(box) {
  const shown = shownOf(box.item);
  const [rows, centres, waysIn, waysOut, edges] = get("view", shown);
  box.children = childrenOf(shown).map(measure);
  const lastRow = Math.max(...rows);
  /** @type {Slot[][]} From the ways in, above row 0, to the ways out. */
  const slots = Array.from({ length: lastRow + 3 }, () => []);
  /** @param {number} row @param {number} at */
  const pass = (row, at) => slots[row + 1].push({ at, left: 0, right: 0 });
  box.children.forEach((child, index) => {
    const label = child.children.length ? 0 : textWidth(get("label", child.item), "label");
    const [left, right] = [child.anchor, child.width - child.anchor].map((side) =>
      Math.max(side, label),
    );
    slots[rows[index] + 1].push({ at: centres[index], left, right });
  });
  for (const [, at] of waysIn) pass(-1, at);
  for (const [, at] of waysOut) pass(lastRow + 1, at);
  for (const [source, , , , , route] of edges) {
    for (const [step, at] of route.entries())
      pass((source === FRAME ? 0 : rows[source] + 1) + step, at);
  }
  const stretched = stretch(slots);
  /** @param {number} at */
  const raw = (at) => stretched.get(at) ?? 0;
  // Edges come in to the right of the title, never through it.
  const shift = Math.max(
    ...slots.flat().map((slot) => PADDING + slot.left - raw(slot.at)),
    ...waysIn.map(([, at]) => box.width + 2 - raw(at)),
  );
  /** @param {number} at */
  const place = (at) => raw(at) + shift;
  box.width = Math.max(
    box.width,
    ...slots.flat().map((slot) => place(slot.at) + slot.right + PADDING),
  );
  box.waysIn = new Map(waysIn.map(([port, at]) => [port, place(at)]));
  box.waysOut = new Map(waysOut.map(([port, at]) => [port, place(at)]));
  box.anchor = box.waysOut.get(0) ?? box.waysIn.get(0) ?? place(centres[0]);
  box.children.forEach((child, index) => {
    child.x = place(centres[index]) - child.anchor;
  });
  const courses = edges.map((edge) => course(box, edge, place));
  const bands = stack(box, rows, edges, courses);
  box.wires = edges.map((edge, index) => wire(box, edge, courses[index], rows, bands));
}

/**
 * New positions that keep the old order and spacing, and give each slot its room. What stood in one
 * column still does, so straight edges stay straight. Packing from both sides keeps it balanced.
 * @param {Slot[][]} slots
 */
function stretch(slots) {
  const columns = [...new Set(slots.flat().map((slot) => slot.at))].sort((a, b) => a - b);
  const demands = columns
    .slice(1)
    .map((at, i) => ({ from: columns[i], to: at, room: 0.6 * (at - columns[i]) }));
  for (const row of slots) {
    row.sort((a, b) => a.at - b.at);
    row.slice(1).forEach((slot, i) => {
      if (slot.at > row[i].at)
        demands.push({ from: row[i].at, to: slot.at, room: row[i].right + SPACE + slot.left });
    });
  }
  const [fromLeft, fromRight] = [new Map(), new Map()];
  for (const { from, to, room } of demands.sort((a, b) => a.to - b.to)) {
    fromLeft.set(to, Math.max(fromLeft.get(to) ?? 0, (fromLeft.get(from) ?? 0) + room));
  }
  for (const { from, to, room } of demands.sort((a, b) => b.from - a.from)) {
    fromRight.set(from, Math.max(fromRight.get(from) ?? 0, (fromRight.get(to) ?? 0) + room));
  }
  return new Map(
    columns.map((at) => [at, Math.round(((fromLeft.get(at) ?? 0) - (fromRight.get(at) ?? 0)) / 2)]),
  );
}

/** An edge's position in each row from its source to its target. @param {Box} box @param {Edge} edge @param {(at: number) => number} place */
function course(box, [source, sourcePort, target, targetPort, access, route], place) {
  const [from, to, between] = [box.children[source], box.children[target], route.map(place)];
  /** @param {Box} child @param {number} toward */
  const beside = (child, toward) =>
    Math.min(Math.max(toward, child.x + 18), child.x + child.width - 18);
  const goal = to
    ? to.x + (to.waysIn.get(targetPort) ?? to.anchor)
    : (box.waysOut.get(targetPort) ?? 0);
  let start = from
    ? from.x + (from.waysOut.get(sourcePort) ?? from.anchor)
    : (box.waysIn.get(sourcePort) ?? 0);
  if (from && (access || (from.children.length && !from.waysOut.has(sourcePort)))) {
    start = beside(from, between[0] ?? goal);
    if (access && Math.abs(start - from.x - from.anchor) < 12) start -= 24;
  }
  const last = between.at(-1) ?? start;
  if (!to || to.waysIn.has(targetPort)) return [start, ...between, goal];
  // Edges arrive on the side that they come from, and so do not pile up on one point.
  return [start, ...between, to.children.length ? beside(to, last) : beside(to, (goal + last) / 2)];
}

/**
 * The top and bottom of each row, from the ways in to the ways out. A gap is taller where an edge has far to go in it.
 * @param {Box} box @param {number[]} rows @param {Edge[]} edges @param {number[][]} courses
 */
function stack(box, rows, edges, courses) {
  const count = Math.max(...rows) + 3;
  const [heights, reaches] = [new Array(count).fill(0), new Array(count).fill(0)];
  box.children.forEach((child, index) => {
    heights[rows[index] + 1] = Math.max(heights[rows[index] + 1], child.height);
  });
  edges.forEach(([source], index) => {
    const first = source === FRAME ? 0 : rows[source] + 1;
    courses[index].slice(1).forEach((x, step) => {
      reaches[first + step] = Math.max(reaches[first + step], Math.abs(x - courses[index][step]));
    });
  });
  const unseen = edges.filter(
    ([source, port]) => source !== FRAME && !box.children[source].waysOut.has(port),
  );
  const labelled = new Set(unseen.map(([source]) => rows[source]));
  let y = box.item ? HEADER - 12 : -GAP;
  const bands = heights.map((height, row) => {
    const band = [y, y + height];
    const isLabelled = labelled.has(row - 1);
    const gap =
      row === 0
        ? 13
        : row === count - 2
          ? isLabelled && box.waysOut.size
            ? 21
            : 12
          : isLabelled
            ? GAP
            : 16;
    y += height + gap + Math.min(24, reaches[row] / 14);
    return band;
  });
  box.children.forEach((child, index) => {
    child.y = bands[rows[index] + 1][0];
  });
  box.height = bands[count - 1][0];
  return bands;
}

/** @param {Box} box @param {Edge} edge @param {number[]} xs @param {number[]} rows @param {number[][]} bands @returns {Wire} */
function wire(box, edge, xs, rows, bands) {
  const [source, , target, targetPort] = edge;
  const [from, to] = [box.children[source], box.children[target]];
  const first = from ? rows[source] + 1 : 0;
  /** @type {Point[]} */
  const points = xs.flatMap((x, step) =>
    bands[first + step].map((y) => /** @type {Point} */ ([x, y])),
  );
  points[0][1] = from ? from.y + from.height : 0;
  points.pop();
  return { edge, points, hasTip: Boolean(to) && !to.waysIn.has(targetPort) };
}
