// The links between a forward call and its part of the backward pass.
import { boxOf, byTime, childrenOf, data, get, isRepeat, nearest, parents } from "./model.js";

const MOST_CALLS = 40; // in a group that is searched for a common forward call

/** The forward item that this one differentiates, or 0. @param {number} item @returns {number} */
export function forwardOf(item) {
  if (get("phase", item) !== "backward") return 0;
  if (data.forward[item]) return data.forward[item];
  if (get("look", item) === "aten") return forwardOf(parents[item]);
  if (get("calls", item) > MOST_CALLS) return 0;
  const found = new Set(childrenOf(item).map(forwardOf).filter(Boolean));
  return found.size === 1 ? [...found][0] : 0;
}

/** The outermost items that differentiate this one. @param {number} item @returns {number[]} */
export function backwardOf(item) {
  if (!item || get("phase", item) !== "forward") return [];
  const found = new Set();
  const { forward } = data;
  for (let at = forward.indexOf(item); at >= 0; at = forward.indexOf(item, at + 1)) found.add(at);
  const outermost = [...found].filter((op) => !nearest(parents[op], (outer) => found.has(outer)));
  const isRound = !outermost.length && isRepeat(boxOf(item)) && get("look", item) === "round";
  return isRound ? backwardOf(boxOf(item)) : outermost.sort(byTime);
}
