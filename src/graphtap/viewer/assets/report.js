// The page of `explain`: where each call ran, what was fused, and why the program was recorded again.
import { asNanoseconds, html, once } from "./dom.js";
import { data, get, isWithin, nearest, state, summed } from "./model.js";
import { counting, itemLink, link, longList, section } from "./widgets.js";

/**
 * @typedef {[what: string, place: string, advice: string, item: number]} Reason
 * @typedef {object} Report
 * @property {string} summary
 * @property {[label: string, place: string, seconds: number][]} times
 * @property {string[]} remarks
 * @property {[title: string, reasons: Reason[]][]} reasons
 * @property {[item: number, place: string, why: string][]} places  Of each call.
 * @property {[name: string, items: number[]][]} kernels
 * @property {[item: number, text: string][]} notes
 */

/** @type {Record<string, string>} From the slowest. */
const PLACES = {
  python: "as Python",
  autograd: "through autograd",
  aten: "on ATen",
  backend: "in your backend",
  native: "native",
  free: "no work",
};

const placeCounts = once(() =>
  Object.keys(PLACES).map((place) => {
    const calls = (data.report?.places ?? []).filter((row) => row[1] === place);
    return /** @type {const} */ ([place, summed(calls.map(([item]) => [item, 1]))]);
  }),
);

/** @param {number} item */
function callAround(item) {
  return get("look", item) === "aten"
    ? nearest(item, (outer) => get("look", outer) !== "aten")
    : item;
}

/** The places where the calls in an item ran, each with its count. @param {number} item */
function placesIn(item) {
  if (!data.report) return [];
  const counts = placeCounts().map(([place, totals]) => ({ place, count: totals[item] }));
  const working = counts.filter(({ place, count }) => count && place !== "free");
  return working.length ? working : counts.filter(({ count }) => count);
}

/** The kernels that a call is part of. @param {number} item */
function kernelsOf(item) {
  return (data.report?.kernels ?? []).filter(([, items]) => items.includes(item));
}

/** What the box says. @param {number} item */
export function placeReading(item) {
  const places = state.overlay ? [] : placesIn(item);
  if (!places.length || get("look", item) === "python") return "";
  const isFused = get("call", item) && kernelsOf(item).some(([, items]) => items.length > 1);
  if (places.length === 1) return PLACES[places[0].place] + (isFused ? ", fused" : "");
  return places.map(({ place, count }) => `${count} ${PLACES[place]}`).join(" · ");
}

/** A box has the colour of the slowest place in it. @param {number} item */
export function placeClasses(item) {
  if (!data.report || state.overlay) return [];
  const [slowest] = placesIn(callAround(item));
  const partners = kernelsOf(state.selected).flatMap(([, items]) => items);
  const isPartner = !state.open.has(item) && partners.some((other) => isWithin(other, item));
  return [...(slowest ? [`on-${slowest.place}`] : []), ...(isPartner ? ["touching"] : [])];
}

/** For the side panel. @param {number} item */
export function placementOf(item) {
  if (!data.report) return [];
  const notes = data.report.notes.filter(([about]) => about === item);
  const why = data.report.places.find(([about]) => about === item)?.[2];
  const places = placesIn(item).map(({ place, count }) =>
    swatch(
      place,
      get("calls", item) > 1 ? `${counting(count, "call")} ${PLACES[place]}` : PLACES[place],
    ),
  );
  const kernels = kernelsOf(item).flatMap(([name, items]) =>
    items.length > 1
      ? section(
          `Fused into one kernel: ${name}`,
          longList(items, (other) => itemLink(other)),
        )
      : section("Kernel", [html("p", {}, name)]),
  );
  return [
    ...notes.map(([, text]) => html("p", { class: "note" }, text)),
    ...section("Runs", [...places, ...(why ? [html("p", {}, why)] : [])]),
    ...kernels,
  ];
}

/** @param {string} place @param {string} text */
function swatch(place, text) {
  return html("div", { class: "key" }, html("i", { class: `swatch on-${place}` }), text);
}

/** @param {Reason} reason */
function reasonRow([what, place, advice, item]) {
  const below = [place && `at ${place}`, advice].filter(Boolean).join(". ");
  if (item) return link({ "data-item": item }, what, "", below);
  return html("div", { class: "note" }, what, ...(below ? [html("p", {}, below)] : []));
}

/** @param {Report} report */
export function reportOverview({ times, remarks, reasons, places, kernels }) {
  const total = times.reduce((sum, [, , seconds]) => sum + seconds, 0);
  const spent = times.filter(([, , seconds]) => seconds);
  const bar = spent.map(([, place, seconds]) =>
    html("i", { class: `swatch on-${place}`, style: `flex:${seconds / total}` }),
  );
  const shares = spent.map(([label, place, seconds]) =>
    swatch(
      place,
      `${Math.round((100 * seconds) / total)}% ${label}, ${asNanoseconds(seconds * 1e9)}`,
    ),
  );
  const fused = kernels.filter(([, items]) => items.length > 1);
  const onAten = places.filter(([, place]) => place === "aten");
  return [
    ...remarks.map((text) => html("p", {}, text)),
    ...section(
      "Where the time went",
      total ? [html("div", { class: "bar" }, ...bar), ...shares] : [],
    ),
    ...reasons.flatMap(([title, rows]) => section(title, longList(rows, reasonRow))),
    ...section(
      `${counting(onAten.length, "call")} on ATen`,
      longList(onAten, ([item]) => itemLink(item), 5),
    ),
    ...section(
      `${counting(fused.length, "kernel")} with fused calls`,
      longList(fused, ([name, items]) => itemLink(items[0], `${name}, ${items.length} calls`), 5),
    ),
  ];
}
