// The parts that the side panel is made of. One with `data-item`, `data-tensors` or `data-query` is a link.
import { html } from "./dom.js";
import { titleOf, whereIs } from "./names.js";
import { aboutTensor, tensorName } from "./tensors.js";

const [FIRST_ROWS, MORE_ROWS] = [12, 200];

/** A long path wraps at its dots, and a long class name between its words. @param {string} text */
export function breakable(text) {
  if (text.length < 16) return [text];
  const parts = text.split(text.includes(".") ? /(?<=\.)/ : /(?<=[a-z])(?=[A-Z])/);
  return parts.flatMap((part) => [part, html("wbr")]);
}

/** @param {string} title @param {Node[]} parts */
export function section(title, parts) {
  return parts.length ? [html("h3", {}, title), ...parts] : [];
}

/** @param {[string, string | Node][]} rows */
export function table(rows) {
  const cells = rows.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]);
  return rows.length ? [html("dl", {}, ...cells)] : [];
}

/** @param {Record<string, string | number>} target @param {string} title @param {string} note @param {string} below */
export function link(target, title, note = "", below = "") {
  const parts = [html("span", {}, ...breakable(title)), html("span", {}, note)];
  if (below) parts.push(html("small", {}, below));
  return html("button", { class: "link", ...target }, ...parts);
}

/** @param {number} item */
export function itemLink(item, note = "", below = whereIs(item)) {
  return link({ "data-item": item }, titleOf(item), note, below);
}

/** @param {number} tensor */
export function tensorLink(tensor, name = tensorName(tensor), below = aboutTensor(tensor).stats) {
  const row = link({ "data-tensors": tensor }, name, aboutTensor(tensor).type, below);
  row.classList.add("tensor");
  return row;
}

/**
 * Some of the rows, with buttons that say how many more there are, and show them.
 * @template T @param {T[]} things @param {(thing: T) => HTMLElement} row @param {number} count @param {number} start
 */
export function longList(things, row, count = FIRST_ROWS, start = 0) {
  /** @param {number} from @param {number} to @param {boolean} isBefore @returns {HTMLElement[]} */
  const rest = (from, to, isBefore) => {
    if (to - from < 3) return things.slice(from, to).map(row);
    const size = Math.min(MORE_ROWS, to - from);
    const total = size < to - from ? ` of ${(to - from).toLocaleString("en")}` : "";
    const text = `Show ${size}${total} ${isBefore ? "earlier" : "more"}`;
    const button = html("button", { class: "more" }, text);
    button.addEventListener("click", () => {
      const parts = isBefore
        ? [...rest(from, to - size, true), ...things.slice(to - size, to).map(row)]
        : [...things.slice(from, from + size).map(row), ...rest(from + size, to, false)];
      button.replaceWith(...parts);
    });
    return [button];
  };
  const end = Math.min(things.length, start + count);
  const shown = things.slice(start, end).map(row);
  return [...rest(0, start, true), ...shown, ...rest(end, things.length, false)];
}

/** @param {number} count @param {string} one @param {string} many */
export function counting(count, one, many = `${one}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
}
