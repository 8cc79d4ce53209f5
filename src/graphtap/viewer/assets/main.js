// What the mouse and the keyboard do.
import { bringIntoSight, canvas, fit, followPointer, scene, shift, zoom } from "./camera.js";
import { asCount, asFlops, byId, html } from "./dom.js";
import { areas, asFile, draw } from "./drawing.js";
import {
  boxOf,
  childrenOf,
  data,
  get,
  isRepeat,
  parents,
  reveal,
  shownOf,
  state,
  turn,
} from "./model.js";
import { OVERLAYS, overlay } from "./overlays.js";
import { forwardOf, showDetails, showMatches } from "./panel.js";
import { search } from "./search.js";

const searchBox = /** @type {HTMLInputElement} */ (byId("search"));
/** @type {number[]} */
let hits = [];
let hitIndex = -1;

/** Draw again. The pivot stays where it is on the screen. @param {number} pivot */
function redraw(pivot) {
  const before = areas.get(pivot);
  draw(scene, forwardOf(state.selected));
  const after = areas.get(pivot);
  if (before && after)
    shift(after.x + after.width / 2 - before.x - before.width / 2, after.y - before.y);
}

/** @param {number} item */
function select(item) {
  reveal(item);
  state.selected = item;
  redraw(boxOf(item));
  showDetails(item);
  const area = areas.get(boxOf(item));
  if (!item || !area) return;
  const context = state.open.has(boxOf(item)) ? 0 : 60; // a lone box is shown with its neighbours
  bringIntoSight({ ...area, y: area.y - context, height: area.height + 2 * context });
}

/** @param {number} item */
function toggle(item) {
  if (item && data.columns.children[item] && !state.open.delete(item)) state.open.add(item);
  select(item);
}

/** Page through the innermost repeat at or around the selection. @param {number} step */
function page(step, item = state.selected) {
  let repeat = item;
  while (repeat && !isRepeat(repeat)) repeat = parents[repeat];
  if (!repeat) return;
  turn(repeat, step);
  select(shownOf(repeat));
}

/** @param {MouseEvent} event */
function onCanvasClick(event) {
  const target = /** @type {Element} */ (event.target);
  const item = Number(target.closest("[data-item]")?.getAttribute("data-item") ?? 0);
  const step = target.closest("[data-step]")?.getAttribute("data-step");
  if (step) page(Number(step), item);
  else toggle(item);
}

/** @param {number} step */
function move(step) {
  const order = [...areas.keys()];
  const next = order[order.indexOf(boxOf(state.selected)) + step];
  if (next) select(next);
}

function enter() {
  const item = boxOf(state.selected);
  if (state.open.has(item)) select(childrenOf(shownOf(item))[0] ?? item);
  else toggle(item);
}

function leave() {
  const item = boxOf(state.selected);
  if (state.open.has(item)) toggle(item);
  else select(boxOf(parents[item]));
}

function reset() {
  Object.assign(state, { open: new Set(data.open), pages: new Map() });
  select(0);
  fit();
}

function switchTheme() {
  const root = document.documentElement;
  const now =
    root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = now === "dark" ? "light" : "dark";
}

function download() {
  const href = URL.createObjectURL(new Blob([asFile(scene)], { type: "image/svg+xml" }));
  html("a", { href, download: `${get("headline", 0).replace(/[^\w.-]+/g, "_")}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Choosing the overlay that is on turns it off. @param {string} key */
function chooseOverlay(key) {
  const chosen = OVERLAYS[key];
  if (!chosen?.amounts) return;
  overlay.current = overlay.current === chosen ? null : chosen;
  for (const button of byId("overlays").children) {
    button.setAttribute("aria-pressed", String(OVERLAYS[button.id] === overlay.current));
  }
  select(overlay.current?.notes?.[0]?.[0] ?? state.selected);
  if (!state.selected) fit();
}

function onSearch() {
  [hits, hitIndex] = [search(searchBox.value), -1];
  redraw(0);
  if (state.found) showMatches(hits);
  else showDetails(state.selected);
}

/** @param {KeyboardEvent} event */
function onSearchKey(event) {
  if (event.key === "Enter" && hits.length) {
    hitIndex =
      (event.shiftKey ? Math.max(hitIndex, 0) - 1 + hits.length : hitIndex + 1) % hits.length;
    select(hits[hitIndex]);
  } else if (event.key === "Escape") {
    searchBox.value = "";
    onSearch();
    canvas.focus();
  }
}

/** @type {Record<string, () => void>} */
const SHORTCUTS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  ArrowRight: enter,
  ArrowLeft: leave,
  Enter: () => toggle(boxOf(state.selected)),
  Escape: () => select(0),
  "[": () => page(-1),
  "]": () => page(1),
  "/": () => searchBox.focus(),
  "+": () => zoom(1.25),
  "=": () => zoom(1.25),
  "-": () => zoom(0.8),
  f: fit,
  s: download,
  t: switchTheme,
  0: reset,
  ...Object.fromEntries(
    Object.keys(OVERLAYS).map((key, index) => [index + 1, () => chooseOverlay(key)]),
  ),
};

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.target === searchBox) return onSearchKey(event);
  const pressesButton = event.key === "Enter" && event.target instanceof HTMLButtonElement;
  if (pressesButton || event.ctrlKey || event.metaKey || event.altKey || !SHORTCUTS[event.key])
    return;
  event.preventDefault();
  SHORTCUTS[event.key]();
}

function fillHeader() {
  const [calls, flops] = [data.columns.calls[0], data.columns.flops[0]];
  const totals = [
    data.parameters && `${asCount(data.parameters)} parameters`,
    flops && asFlops(flops),
    `${calls.toLocaleString("en")} ${calls === 1 ? "call" : "calls"}`,
  ];
  byId("totals").append(totals.filter(Boolean).join(" · "));
  Object.entries(OVERLAYS).forEach(([id, { title, amounts, missing }], index) => {
    const hint = amounts ? `Colour by ${title} (${index + 1})` : missing;
    const button = html("button", { id, "aria-pressed": "false", title: hint }, title);
    button.toggleAttribute("disabled", !amounts);
    button.addEventListener("click", () => chooseOverlay(id));
    byId("overlays").append(button);
  });
}

fillHeader();
for (const [id, action] of Object.entries({ fit, reset, download, theme: switchTheme })) {
  byId(id).addEventListener("click", action);
}
byId("panel").addEventListener("click", (event) => {
  const item = /** @type {Element} */ (event.target)
    .closest("[data-item]")
    ?.getAttribute("data-item");
  if (item) select(Number(item));
});
searchBox.addEventListener("input", onSearch);
addEventListener("keydown", onKey);
// In a notebook the frame may get its size only after this script has run, and with no resize event.
new ResizeObserver(fit).observe(document.body);
followPointer(onCanvasClick);
reset();
// The page opens on the answer that it was saved for.
chooseOverlay(data.differences ? "diff" : data.times ? "time" : data.nans?.length ? "nan" : "");
