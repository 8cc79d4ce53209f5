// Finds items by name, op, shape or line.
import { childrenOf, data, get, itemCount, parents, state } from "./model.js";
import { placeOf } from "./panel.js";

/** `1x16x64`, `1×16×64` and `(1, 16, 64)` all become `1,16,64`. @param {string} text */
function normalised(text) {
  return text.toLowerCase().replace(/(?<=\d)\s*[x×,]\s*(?=\d)/g, ",");
}

/** The text of each cell of the pool that is searched, made on first use. @type {Map<number, string>} */
const texts = new Map();
/** @type {[keyof typeof data.columns, (item: number) => string][]} */
const FIELDS = [
  ["headline", (item) => get("headline", item)],
  ["name", (item) => get("name", item)],
  ["caption", (item) => get("caption", item)],
  ["label", (item) => get("label", item)],
  ["source", placeOf],
  ["facts", (item) => searchedFacts(item)],
];

/** @param {number} item */
function searchedFacts(item) {
  const sections = get("facts", item).filter(([title]) =>
    ["Call", "Result", "Tensor"].includes(title),
  );
  return sections.flatMap(([, rows]) => rows.map(([, text]) => text)).join("\n");
}

/** A number matches whole, so that `model.py:1` does not find line 12. @param {string} word */
function pattern(word) {
  const bare = word.replace(/^[([]([\d,]+)[)\]]$/, "$1");
  const escaped = bare.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  return new RegExp(
    `${/^\d/.test(bare) ? "(?<!\\d)" : ""}${escaped}${/\d$/.test(bare) ? "(?!\\d)" : ""}`,
  );
}

/** @param {RegExp} wanted @returns {(item: number) => boolean} */
function matcher(wanted) {
  const verdicts = new Int8Array(data.pool.length);
  return (item) =>
    FIELDS.some(([column, textOf]) => {
      const cell = data.columns[column][item];
      if (!verdicts[cell]) {
        if (!texts.has(cell)) texts.set(cell, normalised(textOf(item)));
        verdicts[cell] = wanted.test(texts.get(cell) ?? "") ? 1 : -1;
      }
      return verdicts[cell] > 0;
    });
}

/** The outermost items that hold every word, in the order they ran. @param {string} query */
export function search(query) {
  const words = normalised(query).split(/\s+/).filter(Boolean);
  const matchers = words.map((word) => matcher(pattern(word)));
  const [found, matches] = [new Uint8Array(itemCount), /** @type {number[]} */ ([])];
  // A shape or a line is also that of each group around an op, so those look further in.
  const looksInside = words.some((word) => /^[([]?\d|:\d/.test(word));
  /** @param {number} item @returns {boolean} */
  const visit = (item) => {
    const isMatch =
      item > 0 && get("look", item) !== "repeat" && matchers.every((test) => test(item));
    const isCall = get("facts", item)[0]?.[0] === "Call";
    const holdsMatch =
      !(isMatch && (isCall || !looksInside)) && childrenOf(item).map(visit).includes(true);
    if (isMatch && !holdsMatch) matches.push(item);
    found[item] = holdsMatch ? 1 : isMatch ? 2 : 0;
    return found[item] > 0;
  };
  if (words.length) visit(0);
  for (const item of matches) if (get("look", parents[item]) === "repeat") found[parents[item]] = 2;
  state.found = words.length ? found : null;
  return matches;
}
