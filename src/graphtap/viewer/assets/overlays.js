// Colours the picture by time, FLOPs, memory, NaNs or differences.
import { asBytes, asFlops, asNanoseconds } from "./dom.js";
import { data, summed } from "./model.js";

/**
 * @typedef {object} Overlay
 * @property {string} title
 * @property {string} missing  How to get it, if the page has no data for it.
 * @property {ArrayLike<number> | null} amounts
 * @property {(amount: number) => string} text
 * @property {[item: number, note: string][]} [notes]  The first is where the trouble starts.
 * @property {string} [clear]  What to say if there are no notes.
 */

/** @param {[number, string][] | null} notes */
function counted(notes) {
  return { amounts: notes && summed(notes.map(([item]) => [item, 1])), notes: notes ?? [] };
}

/** @type {Record<string, Overlay>} */
export const OVERLAYS = {
  time: {
    title: "Time",
    missing: "Save the graph with profile=, or use graphtap profile -o.",
    amounts: data.times && summed(data.times),
    text: (seconds) => asNanoseconds(seconds * 1e9),
  },
  flops: { title: "FLOPs", missing: "", amounts: data.columns.flops, text: asFlops },
  memory: { title: "Memory", missing: "", amounts: data.columns.memory, text: asBytes },
  nan: {
    title: "NaN",
    missing: "Capture the graph with values=True.",
    ...counted(data.nans),
    text: (count) => (count > 1 ? `${count} not finite` : "not finite"),
    clear: "No NaN or infinity is born in this graph.",
  },
  diff: {
    title: "Diff",
    missing: "Save the graph with diff=, or use graphtap diff -o.",
    ...counted(data.differences),
    text: (count) => (count > 1 ? `${count} differences` : "differs"),
    clear: "The graphs are the same.",
  },
};

/** @type {{ current: Overlay | null, hottest: number }} */
export const overlay = { current: null, hottest: 0 };

/** From 0 to 1, which is the hottest closed box in the picture. @param {number} item */
export function heatOf(item) {
  const amounts = overlay.current?.amounts;
  if (!amounts?.[item]) return 0;
  return overlay.current?.notes ? 0.4 : (amounts[item] / overlay.hottest) ** 0.7;
}

/** What the overlay says on a box. @param {number} item */
export function readingOf(item) {
  const shown = overlay.current;
  if (!shown?.amounts?.[item]) return "";
  if (shown.notes?.[0][0] === item) return shown.notes[0][1].slice(0, 60);
  const share = Math.round((100 * shown.amounts[item]) / shown.amounts[0]);
  return shown.text(shown.amounts[item]) + (shown.notes || !share ? "" : ` · ${share}%`);
}
