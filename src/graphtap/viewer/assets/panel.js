// The side panel. Anything in it with `data-item` is a link to that item.
import { asBytes, asFlops, byId, html, svg } from "./dom.js";
import { areas, shapeOf } from "./drawing.js";
import { boxOf, childrenOf, data, get, isRepeat, itemCount, parents, shownOf } from "./model.js";
import { OVERLAYS, overlay } from "./overlays.js";

const MOST_LINKS = 40;
/** @type {Record<string, string>} */
const LOOK_NAMES = {
  module: "Module",
  call: "Python function",
  repeat: "Repeat, shown once",
  part: "Several lines of code",
  op: "Call to torch",
  aten: "ATen op",
  extension: "Compiled extension",
  function: "autograd.Function",
  check: "Python read a tensor's value",
  state: "State that the program changes",
};
/** @type {Record<string, string>} */
const PHASE_NAMES = { forward: "Forward", backward: "Backward", optimizer: "Optimizer" };
/** @type {[string, string][]} */
const KEYS = [
  ["click, Enter", "open or close"],
  ["↑ ↓ ← →", "move"],
  ["[ ]", "other instances"],
  ["/", "search"],
  ["drag, scroll", "pan"],
  ["pinch, + −", "zoom"],
];

/** @param {string} title @param {Node[]} parts */
function section(title, parts) {
  return parts.length ? [html("h3", {}, title), ...parts] : [];
}

/** @param {[string, string][]} rows */
function table(rows) {
  const cells = rows.flatMap(([name, text]) =>
    name ? [html("dt", {}, name), html("dd", {}, text)] : [html("dd", { class: "wide" }, text)],
  );
  return rows.length ? [html("dl", {}, ...cells)] : [];
}

/** @param {number} item */
function titleOf(item) {
  const [name, headline] = [get("name", item), get("headline", item)];
  return get("look", item) === "module" && name.endsWith(headline) ? name : headline;
}

/** @param {number} item @param {string} note */
function link(item, note, title = titleOf(item)) {
  return html(
    "button",
    { class: "link", "data-item": item },
    html("span", {}, title),
    html("span", {}, note),
  );
}

/** @param {number} item */
export function placeOf(item) {
  const source = get("source", item);
  return source ? `${source[0].split(/[\\/]/).pop()}:${source[1]}` : "";
}

/** The forward op that an item differentiates, if all of it is of one. @param {number} item @returns {number} */
export function forwardOf(item) {
  if (get("phase", item) !== "backward") return 0;
  const found = new Set(
    [data.columns.forward[item], ...childrenOf(item).map(forwardOf)].filter(Boolean),
  );
  return found.size === 1 && data.columns.calls[item] < 40 ? [...found][0] : 0;
}

/** @param {number} item */
function gradientLinks(item) {
  const forward = forwardOf(item);
  if (forward) return section("Gradient of", [link(forward, placeOf(forward))]);
  const ops = item ? data.columns.forward.flatMap((of, op) => (of === item ? [op] : [])) : [];
  const links = ops
    .slice(0, MOST_LINKS)
    .map((op) => link(op, get("label", op), get("headline", op)));
  return section("Its gradient", links);
}

/** @param {number} item */
function costsOf(item) {
  const { calls, flops, memory } = data.columns;
  const seconds = OVERLAYS.time.amounts?.[item];
  /** @type {[string, string | false][]} */
  const rows = [
    ["time", Boolean(seconds) && OVERLAYS.time.text(seconds ?? 0)],
    ["calls", calls[item] > 1 && calls[item].toLocaleString("en")],
    ["FLOPs", flops[item] > 0 && asFlops(flops[item])],
    ["memory", memory[item] > 0 && `${asBytes(memory[item])} of new tensors`],
  ];
  return table(rows.flatMap(([name, text]) => (text ? [[name, text]] : [])));
}

/** @param {number} item */
function describe(item) {
  const [source, look, name] = [get("source", item), get("look", item), get("name", item)];
  const hasCount = get("facts", item).some(([title]) => title === "Parameters");
  const caption = get("caption", item) + (hasCount ? " parameters" : "");
  const kind = [
    look === "phase" ? "" : (LOOK_NAMES[look] ?? look),
    caption,
    get("phase", item).replace("forward", ""),
  ];
  const notes = [...(data.nans ?? []), ...(data.differences ?? [])].filter(
    ([about]) => about === item,
  );
  const instances = isRepeat(item) ? childrenOf(item) : [];
  const odd = get("odd", item).slice(0, MOST_LINKS);
  const usual = instances.find((_, index) => !get("odd", item).includes(index)) ?? 0;
  return [
    html("h2", {}, titleOf(item)),
    html("p", {}, [...new Set(kind)].filter(Boolean).join(" · ")),
    ...(name && name !== titleOf(item) ? [html("p", {}, name)] : []),
    ...notes.map(([, note]) => html("p", { class: "note" }, note)),
    ...section(
      "Instances that differ",
      odd.map((index) => link(instances[index], contrast(instances[index], usual))),
    ),
    ...section(
      "Source",
      source
        ? [
            html("p", { title: source[0] }, placeOf(item)),
            ...(source[2] ? [html("pre", {}, source[2])] : []),
          ]
        : [],
    ),
    ...gradientLinks(item),
    ...get("facts", item).flatMap(([title, rows]) => section(title, table(rows))),
    ...section("Cost", costsOf(item)),
  ];
}

/** @param {number} instance @param {number} usual */
function contrast(instance, usual) {
  const [own, others] = [data.columns.calls[instance], data.columns.calls[usual]];
  return own === others ? "other ops, shapes or arguments" : `${own} calls, not ${others}`;
}

/** @param {string} look @param {string} phase @param {string} text */
function keyEntry(look, phase, text) {
  const sample = svg(
    "svg",
    { width: 34, height: 16 },
    svg("g", { class: `item ${look} ${phase}` }, ...shapeOf(look, 30, 16)),
  );
  return html("div", { class: "key" }, sample, text);
}

function legend() {
  const [looks, phases] = [data.columns.look, data.columns.phase].map((column) =>
    [...new Set(column)].map((cell) => data.pool[cell]),
  );
  const phaseEntries = Object.entries(PHASE_NAMES).filter(
    ([phase]) => phases.length > 1 && phases.includes(phase),
  );
  return [
    ...phaseEntries.map(([phase, text]) => keyEntry("module", phase, text)),
    ...Object.entries(LOOK_NAMES).flatMap(([look, text]) =>
      looks.includes(look) ? [keyEntry(look, "", text)] : [],
    ),
    ...(data.parameters ? [html("p", {}, "The number on a box counts its parameters.")] : []),
  ];
}

/** The overlay's notes, or the closed boxes in sight that cost the most. */
function ranking() {
  const shown = overlay.current;
  const amounts = shown?.amounts;
  if (!shown || !amounts) return [];
  if (shown.notes) {
    const links = shown.notes
      .slice(0, MOST_LINKS)
      .map(([item, note]) => link(item, note, item ? titleOf(item) : "elsewhere"));
    return section(shown.title, links.length ? links : [html("p", {}, shown.clear ?? "")]);
  }
  const closed = [...areas.keys()].filter(
    (item) => amounts[item] && !areas.has(childrenOf(shownOf(item))[0]),
  );
  const top = closed.sort((a, b) => amounts[b] - amounts[a]).slice(0, 10);
  return section(shown.title, [
    html("p", {}, `${shown.text(amounts[0])} in all`),
    ...top.map((item) => link(item, shown.text(amounts[item]))),
  ]);
}

function overview() {
  const warning = data.complete
    ? []
    : ["Recording stopped early: this is only the start of the program."];
  return [
    html("h2", {}, get("headline", 0)),
    html(
      "p",
      {},
      itemCount > 1
        ? "Click a box to open it, or to see its details."
        : "The program did nothing to tensors.",
    ),
    ...warning.map((text) => html("p", { class: "note" }, text)),
    ...ranking(),
    ...section("Key", legend()),
    ...section("Keyboard and mouse", table(KEYS)),
  ];
}

/** @param {number} item */
export function showDetails(item) {
  const around = item && parents[boxOf(item)];
  const parts = item
    ? [...describe(item), ...section("Inside", around ? [link(around, "")] : []), ...ranking()]
    : overview();
  byId("panel").replaceChildren(...parts);
}

/** @param {number[]} items */
export function showMatches(items) {
  const count = `${items.length.toLocaleString("en")} ${items.length === 1 ? "match" : "matches"}`;
  const hint = items.length
    ? "Enter goes to the next, Shift+Enter back."
    : "Try a module, an op, 1x16x64 or model.py:12.";
  const links = items.slice(0, MOST_LINKS).map((item) => link(item, placeOf(item)));
  byId("panel").replaceChildren(html("h2", {}, count), html("p", {}, hint), ...links);
}
