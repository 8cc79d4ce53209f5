// Keeps the reader's place in the page's address, so that it can be shared, reloaded and gone back to.
import { camera } from "./camera.js";
import { data, get, isRepeat, itemCount, state } from "./model.js";
import { hasOverlay } from "./overlays.js";
import { tensorCount } from "./tensors.js";

const firstOpen = new Set(data.open);
// A notebook's frame has no address of its own.
const hasAddress = location.protocol !== "about:";
// Writing history is slower than drawing, and browsers limit its rate, so it waits this many milliseconds.
const HISTORY_DELAY = 250;
/** @type {{ hash: string, left: typeof camera | null }[]} */
const unwritten = [];

function address() {
  const fields = {
    at: String(state.selected),
    open: [...state.open].filter((item) => !firstOpen.has(item)).join("."),
    closed: data.open.filter((item) => !state.open.has(item)).join("."),
    pages: [...state.pages].flat().join("."),
    overlay: state.overlay,
    follow: state.followed.join("."),
    find: state.query,
  };
  return `#${new URLSearchParams(Object.entries(fields).filter(([, text]) => text))}`;
}

/** Anything in the address that is not of this graph is ignored. @returns {boolean} Whether it holds a place. */
export function readAddress() {
  unwritten.length = 0;
  const fields = new URLSearchParams(location.hash.slice(1));
  if (!fields.has("at")) return false;
  /** @param {string} name */
  const numbers = (name) => (fields.get(name)?.match(/\d+/g) ?? []).map(Number);
  /** @param {number} item */
  const isGroup = (item) => item < itemCount && get("children", item) > 0;
  const [closed, pages] = [new Set(numbers("closed")), numbers("pages")];
  const overlay = fields.get("overlay") ?? "";
  const open = [...data.open, ...numbers("open")].filter(
    (item) => isGroup(item) && !closed.has(item),
  );
  state.open = new Set([0, ...open]);
  state.pages = new Map();
  for (let at = 0; at + 1 < pages.length; at += 2) {
    const [repeat, page] = pages.slice(at, at + 2);
    if (isGroup(repeat) && isRepeat(repeat) && page < get("children", repeat))
      state.pages.set(repeat, page);
  }
  state.selected = numbers("at").find((item) => item < itemCount) ?? 0;
  state.overlay = hasOverlay(overlay) ? overlay : "";
  state.followed = numbers("follow").filter((tensor) => tensor < tensorCount);
  state.query = fields.get("find") ?? "";
  return true;
}

/** Back will return to the camera as it was. @param {typeof camera} before @param {boolean} isNewStop  If not, Back skips the place that is left. */
export function writeAddress(before, isNewStop) {
  const [hash, last] = [address(), unwritten.at(-1)];
  if (!hasAddress || hash === (last?.hash ?? location.hash)) return;
  if (last && !isNewStop) last.hash = hash;
  else unwritten.push({ hash, left: isNewStop ? before : null });
  if (!last) setTimeout(writeHistory, HISTORY_DELAY);
}

function writeHistory() {
  for (const { hash, left } of unwritten.splice(0)) {
    history.replaceState(left, "", left ? null : hash);
    if (left) history.pushState(null, "", hash);
  }
}
