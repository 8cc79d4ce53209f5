// The top of the side panel: a list that stays while the reader visits its rows.
import { costTable } from "./costs.js";
import { byId, html } from "./dom.js";
import { data, get, state } from "./model.js";
import { lineOf } from "./names.js";
import { currentOverlay } from "./overlays.js";
import { matches } from "./search.js";
import { aboutTensor, makerOf, originOf, passersOf, readersOf, tensorName } from "./tensors.js";
import { counting, itemLink, link, longList, section, tensorLink } from "./widgets.js";

const ROWS = 20;
const list = byId("list");
let listed = "";

/** @param {string} title */
function listHeading(title) {
  const close = html("button", { class: "close", "aria-label": "Close the list" }, "×");
  return html("div", { class: "heading" }, html("h2", {}, title), close);
}

/** @param {number} tensor */
function tensorTrail(tensor) {
  const { type, role, stats } = aboutTensor(tensor);
  const [maker, readers, passers] = [makerOf(tensor), readersOf(tensor), passersOf(tensor)];
  const of = data.tensors.gradientOf[originOf(tensor)];
  const outside = role === "parameter" ? "A parameter." : "It is from outside the program.";
  /** @param {number} item */
  const reader = (item) => itemLink(item, passers.has(item) ? "returns it as it is" : lineOf(item));
  return [
    listHeading(tensorName(tensor)),
    ...[type, stats, !maker && outside].flatMap((text) => (text ? [html("p", {}, text)] : [])),
    ...section("Gradient of", of < 0 ? [] : [tensorLink(originOf(of))]),
    ...section("Made by", maker ? [itemLink(maker, lineOf(maker))] : []),
    html("h3", {}, readers.length ? `Read by ${readers.length.toLocaleString("en")}` : "Not read"),
    ...longList(readers, reader, ROWS),
  ];
}

/** @param {number[]} tensors */
function tensorChoice(tensors) {
  const rows = longList(tensors, (tensor) => tensorLink(tensor), ROWS);
  return [listHeading(counting(tensors.length, "tensor")), ...rows];
}

function matchCount() {
  const { items } = matches();
  const [position, count] = [
    items.indexOf(state.selected),
    counting(items.length, "match", "matches"),
  ];
  return position < 0 ? count : `${(position + 1).toLocaleString("en")} of ${count}`;
}

function matchList() {
  const { items } = matches();
  const hint = items.length
    ? "Enter goes to the next, Shift+Enter back."
    : "Try a module, an op, a parameter, 1x16x64 or model.py:12.";
  const position = items.indexOf(state.selected);
  const start = position < ROWS ? 0 : position - 3;
  const rows = longList(items, (item) => itemLink(item, lineOf(item)), ROWS, start);
  return [listHeading(matchCount()), html("p", {}, hint), ...rows];
}

/** @param {import("./overlays.js").Overlay} shown */
function overlayList(shown) {
  if (!shown.notes)
    return [listHeading(`${shown.title}: ${shown.text(shown.amounts()[0])}`), costTable(shown)];
  const drawn = `The picture is of the ${data.drawn} graph. Changes read first -> second.`;
  const hints = [state.overlay === "diff" && drawn, !shown.notes.length && shown.clear];
  /** @param {import("./model.js").Note} note */
  const row = ([item, note]) => {
    if (!item) return link({ disabled: "" }, "Not in this picture", "", note);
    return get("look", item) === "state" ? itemLink(item, "", note) : itemLink(item, note);
  };
  return [
    listHeading(`${shown.title}: ${counting(shown.notes.length, "place")}`),
    ...hints.flatMap((text) => (text ? [html("p", {}, text)] : [])),
    ...longList(shown.notes, row, ROWS),
  ];
}

/** A followed tensor comes before a search, and a search before an overlay. */
export function listOnShow() {
  if (state.followed.length) return "tensor";
  if (!matches().isEmpty) return "search";
  return currentOverlay() ? "overlay" : "";
}

function listParts() {
  const [kind, { followed }, shown] = [listOnShow(), state, currentOverlay()];
  if (kind === "tensor")
    return followed.length > 1 ? tensorChoice(followed) : tensorTrail(followed[0]);
  if (kind === "search") return matchList();
  return shown ? overlayList(shown) : [];
}

export function showList() {
  const kind = listOnShow();
  const subject = { tensor: state.followed, search: state.query, overlay: state.overlay, "": "" }[
    kind
  ];
  const currentRow = () => list.querySelector(`[data-item="${state.selected}"]`);
  const isRowMissing =
    kind === "search" && !currentRow() && matches().items.includes(state.selected);
  if (listed !== `${kind} ${subject}` || isRowMissing) {
    listed = `${kind} ${subject}`;
    if (!list.hidden) list.scrollTop = 0;
    list.replaceChildren(...listParts());
  }
  list.hidden = !kind;
  if (kind === "search") list.querySelector("h2")?.replaceChildren(matchCount());
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const row = currentRow();
  if (!(row instanceof HTMLElement)) return;
  row.setAttribute("aria-current", "true");
  if (kind !== "search") return;
  // Not `scrollIntoView`, which would also scroll a notebook.
  const [top, bottom] = [row.offsetTop - 48, row.offsetTop + row.offsetHeight - list.clientHeight];
  list.scrollTop = Math.max(bottom, Math.min(list.scrollTop, top));
}
