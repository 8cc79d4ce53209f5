// Pan and zoom.
import { byId } from "./dom.js";

/** @typedef {import("./drawing.js").Area} Area */

export const canvas = byId("canvas");
export const scene = /** @type {SVGGraphicsElement} */ (canvas.firstElementChild);
const MARGIN = 14;
const LEGIBLE = 0.7;
const camera = { x: 0, y: 0, scale: 1 };
let flight = 0;

/** @param {Partial<typeof camera>} to */
function jump(to) {
  cancelAnimationFrame(flight);
  Object.assign(camera, to);
  scene.setAttribute("transform", `translate(${camera.x},${camera.y}) scale(${camera.scale})`);
}

/** @param {typeof camera} to */
function glide(to) {
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) return jump(to);
  const [from, start] = [{ ...camera }, performance.now()];
  const step = () => {
    const done = 1 - (1 - Math.min(1, (performance.now() - start) / 220)) ** 3;
    /** @param {keyof typeof camera} key */
    const mix = (key) => from[key] + (to[key] - from[key]) * done;
    jump({ x: mix("x"), y: mix("y"), scale: mix("scale") });
    if (done < 1) flight = requestAnimationFrame(step);
  };
  step();
}

/** @param {Area} area */
function scaleToHold({ width, height }) {
  return Math.min(
    (canvas.clientWidth - 2 * MARGIN) / width,
    (canvas.clientHeight - 2 * MARGIN) / height,
  );
}

export function fit() {
  const area = scene.getBBox();
  const scale = Math.max(0.02, Math.min(1.25, scaleToHold(area)));
  const x = (canvas.clientWidth - area.width * scale) / 2 - area.x * scale;
  jump({ x, y: (canvas.clientHeight - area.height * scale) / 2 - area.y * scale, scale });
}

/** Move by a distance in the picture's own units. @param {number} dx @param {number} dy */
export function shift(dx, dy) {
  jump({ x: camera.x - dx * camera.scale, y: camera.y - dy * camera.scale });
}

/** Move as little as will bring an area into sight. If it is too large to read whole, its top. @param {Area} area */
export function bringIntoSight(area) {
  const scale = Math.max(LEGIBLE, Math.min(camera.scale, scaleToHold(area)));
  /** @param {number} offset @param {number} start @param {number} length @param {number} room */
  const settle = (offset, start, length, room) =>
    Math.max(MARGIN, Math.min(offset + start * camera.scale, room - MARGIN - length * scale)) -
    start * scale;
  const x = settle(camera.x, area.x, area.width, canvas.clientWidth);
  glide({ x, y: settle(camera.y, area.y, area.height, canvas.clientHeight), scale });
}

/** @param {number} factor */
export function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const scale = Math.min(4, Math.max(0.02, camera.scale * factor));
  const ratio = scale / camera.scale;
  jump({ x: x - (x - camera.x) * ratio, y: y - (y - camera.y) * ratio, scale });
}

/** @param {(event: MouseEvent) => void} onClick  Hears of presses that were not drags. */
export function followPointer(onClick) {
  let travelled = 0;
  /** @type {PointerEvent | null} */
  let last = null;
  canvas.addEventListener("pointerdown", (event) => {
    [travelled, last] = [0, event];
  });
  addEventListener("pointermove", (event) => {
    if (!event.buttons) last = null;
    if (last?.pointerId !== event.pointerId) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    [travelled, last] = [travelled + Math.hypot(dx, dy), event];
    jump({ x: camera.x + dx, y: camera.y + dy });
  });
  addEventListener("pointerup", () => {
    last = null;
  });
  canvas.addEventListener("click", (event) => {
    if (travelled < 5) onClick(event);
    travelled = 0;
  });
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

/** A pinch arrives as a wheel with Ctrl held. @param {WheelEvent} event */
function onWheel(event) {
  event.preventDefault();
  const [dx, dy] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? 24 : 1));
  const { left, top } = canvas.getBoundingClientRect();
  const factor = Math.exp(-Math.max(-25, Math.min(25, dy)) / 100);
  if (event.ctrlKey || event.metaKey) zoom(factor, event.clientX - left, event.clientY - top);
  else jump({ x: camera.x - dx, y: camera.y - dy });
}
