// Finds items by name, op, shape or line.
import { data, eachChild, get, itemCount, parents, state } from "./model.js";
import { eachRead, tensorCount } from "./tensors.js";

const [HOLDS_MATCH, IS_MATCH] = [1, 2];
const MOST_WORDS = 16; // each has a bit
const SHAPE = /^(?:[([]([\d,]*)[)\]]|(\d+(?:[x×,]\d+)+))$/;
const PARAMETER = /(?<=\w)\.(weight|bias)\b/;
const PLACE = /^(.*):(\d+)$/;

/** @typedef {import("./tensors.js").Tensor} Tensor */

/** A shape is one word, however it is spaced. @param {string} query */
function wordsIn(query) {
  const joined = query.replace(/(?<=\d)\s*([x×,])\s*(?=[\d)\]])/g, "$1");
  return joined.split(/\s+/).filter(Boolean).slice(0, MOST_WORDS);
}

/** A shape matches whole. So does a number, so that `layers.1` does not find `layers.12`. @param {string} word */
function pattern(word) {
  const shape = word.match(SHAPE);
  if (shape) return new RegExp(`\\[${((shape[1] ?? shape[2]).match(/\d+/g) ?? []).join(", ")}\\]`);
  const escaped = word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replaceAll(",", ", ?");
  const [before, after] = [/^\d/.test(word) ? "(?<!\\d)" : "", /\d$/.test(word) ? "(?!\\d)" : ""];
  return new RegExp(before + escaped + after, "i");
}

/** The page has relative paths, so either path may be the end of the other. @param {string} word @param {string} file @param {number} line */
function isAt(word, file, line) {
  const [, wanted, number] = word.replaceAll("\\", "/").match(PLACE) ?? [];
  if (wanted === undefined)
    return file.toLowerCase().includes(word.toLowerCase()) && /\.py/.test(word);
  return Number(number) === line && (file.endsWith(wanted) || wanted.endsWith(`/${file}`));
}

/** Sets a bit for each item that the word describes. @param {string} word @param {number} bit @param {Uint16Array} own @param {Uint16Array} passed  What its name tells of the items in it. */
function mark(word, bit, own, passed) {
  const wanted = pattern(word);
  const [NAMED, DESCRIBED] = [1, 2];
  const verdicts = new Int8Array(data.forms.look.length).fill(-1);
  /** @param {number} item */
  const judge = (item) => {
    const [call, source] = [get("call", item), get("source", item)];
    const isGroup = !call || get("look", item) === "module";
    if (wanted.test(get("headline", item)) || wanted.test(get("type", item)))
      return isGroup ? NAMED : DESCRIBED;
    const texts = [get("caption", item), ...(call ? [call[1], call[2]] : [])];
    const isDescribed = texts.some((text) => wanted.test(text));
    return isDescribed || (source && isAt(word, source[0], source[1])) ? DESCRIBED : 0;
  };
  for (let item = 1; item < itemCount; item++) {
    const [form, name] = [data.form[item], data.names[item]];
    if (verdicts[form] < 0) verdicts[form] = judge(item);
    const verdict = name && wanted.test(name) ? NAMED : verdicts[form];
    if (verdict) own[item] |= bit;
    if (verdict === NAMED) passed[item] |= bit;
  }
  markTensors(wanted, bit, own);
}

/** A tensor is found at its maker. Parameters and buffers have none, and are found at their readers. @param {RegExp} wanted @param {number} bit @param {Uint16Array} own */
function markTensors(wanted, bit, own) {
  const { about, maker } = data.tensors;
  const verdicts = new Int8Array(data.pool.length);
  const held = new Uint8Array(tensorCount);
  let isAnyHeld = false;
  for (let tensor = 0; tensor < tensorCount; tensor++) {
    const cell = about[tensor];
    if (!verdicts[cell]) {
      const [name, type] = /** @type {Tensor} */ (data.pool[cell]);
      verdicts[cell] = wanted.test(name) || wanted.test(type) ? 1 : -1;
    }
    if (verdicts[cell] < 0) continue;
    if (maker[tensor]) own[maker[tensor]] |= bit;
    else [held[tensor], isAnyHeld] = [1, true];
  }
  if (!isAnyHeld) return;
  eachRead((item, tensor) => {
    if (held[tensor] && get("look", item) !== "aten") own[item] |= bit;
  });
}

/**
 * The outermost items that every word describes, in the order they ran. A word may instead name a
 * group around the item.
 * @param {string} query
 */
function search(query) {
  const words = wordsIn(query);
  const [found, items] = [new Uint8Array(itemCount), /** @type {number[]} */ ([])];
  if (!words.length) return { query, found, items, isEmpty: true };
  const [own, passed] = [new Uint16Array(itemCount), new Uint16Array(itemCount)];
  for (const [index, word] of words.entries()) mark(word, 1 << index, own, passed);
  const everyWord = (1 << words.length) - 1;
  // A line is also that of the groups that it calls, so the search looks further in.
  const looksInside = words.some((word) => PLACE.test(word));
  /** @param {number} item @param {number} around */
  const visit = (item, around) => {
    const isMatch =
      own[item] && (own[item] | around) === everyWord && get("look", item) !== "repeat";
    const before = items.length;
    if (!isMatch || (looksInside && !get("call", item))) {
      const inside = around | passed[item];
      eachChild(item, (child) => visit(child, inside));
    }
    if (items.length > before) found[item] = HOLDS_MATCH;
    else if (isMatch) found[items[items.push(item) - 1]] = IS_MATCH;
  };
  visit(0, 0);
  for (const item of items)
    if (get("look", parents[item]) === "repeat") found[parents[item]] = IS_MATCH;
  return { query, found, items, isEmpty: false };
}

let latest = search("");

/** Those of the query in the search box. */
export function matches() {
  if (latest.query === state.query) return latest;
  latest = search(state.query);
  // A tied parameter has only its first owner's path, so look for one that this module reads.
  if (!latest.items.length && PARAMETER.test(state.query))
    latest = { ...search(state.query.replace(PARAMETER, " $&")), query: state.query };
  return latest;
}

/** A closed box stands for the matches in it. @param {number} item @param {boolean} isOpen */
export function isFound(item, isOpen) {
  return matches().found[item] >= (isOpen ? IS_MATCH : HOLDS_MATCH);
}
