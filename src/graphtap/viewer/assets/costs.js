// The table of time, FLOPs or memory. It covers the whole graph, whatever is open.
import { html } from "./dom.js";
import { data, eachChild, get } from "./model.js";
import { isModule } from "./names.js";
import { breakable, longList } from "./widgets.js";

/**
 * @typedef {import("./overlays.js").Overlay} Overlay
 * @typedef {{ name: string, calls: number, amount: number, costliest: number }} Row
 */

const GROUPINGS = {
  Layer: "A layer includes the layers that it calls, and its part of the backward pass.",
  Class: "Each call counts for the innermost module around it.",
  Op: "Calls to torch, by function.",
};
/** @type {{ grouping: keyof typeof GROUPINGS, column: "name" | "calls" | "amount", isReversed: boolean }} */
const choice = { grouping: "Layer", column: "amount", isReversed: false };

/** @param {ArrayLike<number>} amounts */
function costRows(amounts) {
  /** @type {Map<string, Row>} */
  const rows = new Map();
  /** @param {string} name @param {number} item @param {number} shown  Where its link leads. */
  const add = (name, item, shown) => {
    const row = rows.get(name) ?? { name, calls: 0, amount: 0, costliest: shown };
    rows.set(name, row);
    row.calls += get("calls", item);
    row.amount += amounts[item];
    if (amounts[shown] > amounts[row.costliest]) row.costliest = shown;
  };
  /** @param {number} item @param {number[]} around  The modules, from the innermost. */
  const visit = (item, around) => {
    const [call, path] = [get("call", item), data.names[item]];
    const isNew = isModule(item) && !around.some((outer) => data.names[outer] === path);
    const modules = isModule(item) ? [item, ...around] : around;
    if (choice.grouping === "Layer" && isNew && path) add(path, item, item);
    if (!call) return eachChild(item, (child) => visit(child, modules));
    const outside = get("phase", item) === "optimizer" ? "(optimizer)" : "(in no layer)";
    const layer = modules.find((module) => data.names[module]);
    if (choice.grouping === "Op") add(call[0], item, item);
    else if (layer === undefined) add(outside, item, item);
    else if (choice.grouping === "Class") add(get("type", layer), item, layer);
  };
  visit(0, []);
  return [...rows.values()].filter((row) => row.amount > 0);
}

/** @param {Row} a @param {Row} b */
function compareRows(a, b) {
  const { column, isReversed } = choice;
  const order =
    column === "name"
      ? a.name.localeCompare(b.name, "en", { numeric: true })
      : b[column] - a[column];
  return isReversed ? -order : order;
}

/** @param {Overlay} shown */
export function costTable(shown) {
  const amounts = shown.amounts();
  const whole = html("div", { class: "costs" });
  /** @param {string} text @param {boolean} isChosen @param {Partial<typeof choice>} change */
  const chooser = (text, isChosen, change) => {
    const button = html("button", { "aria-pressed": String(isChosen) }, text);
    button.addEventListener("click", () => {
      Object.assign(choice, change);
      refill();
    });
    return button;
  };
  /** @param {string} text @param {typeof choice.column} column */
  const heading = (text, column) => {
    const isChosen = choice.column === column;
    const arrow = choice.isReversed === (column === "name") ? " ↓" : " ↑";
    const isReversed = isChosen && !choice.isReversed;
    return chooser(text + (isChosen ? arrow : ""), isChosen, { column, isReversed });
  };
  /** @param {Row} row */
  const line = ({ name, calls, amount, costliest }) => {
    const share = `${((100 * amount) / amounts[0]).toFixed(1)}%`;
    const cells = [name, calls.toLocaleString("en"), shown.text(amount), share];
    const attributes = { class: "link row", "data-item": costliest, style: `--share:${share}` };
    return html("button", attributes, ...cells.map((text) => html("span", {}, ...breakable(text))));
  };
  const refill = () => {
    const groupings = /** @type {(keyof typeof GROUPINGS)[]} */ (Object.keys(GROUPINGS));
    const tabs = groupings.map((grouping) =>
      chooser(grouping, grouping === choice.grouping, { grouping }),
    );
    const headings = [
      heading("name", "name"),
      heading("calls", "calls"),
      heading(shown.title, "amount"),
    ];
    whole.replaceChildren(
      html("div", { class: "choices", role: "group", "aria-label": "Add up by" }, ...tabs),
      html("p", {}, GROUPINGS[choice.grouping]),
      html("div", { class: "row headings" }, ...headings, html("span", {}, "share")),
      ...longList(costRows(amounts).sort(compareRows), line, 20),
    );
  };
  refill();
  return whole;
}
