// Dragging, scrolling and pinching.
import { camera, canvas, jump, zoom } from "./camera.js";

const LONGEST_CLICK = 5; // pixels

/** @param {(event: MouseEvent) => void} onClick  Hears of presses that were not drags. */
export function followPointers(onClick) {
  let travelled = 0;
  /** @type {Map<number, PointerEvent>} The mouse or the fingers that are down. */
  const pressed = new Map();
  canvas.addEventListener("pointerdown", (event) => {
    if (event.isPrimary) pressed.clear();
    travelled = pressed.size ? LONGEST_CLICK : 0;
    pressed.set(event.pointerId, event);
  });
  addEventListener("pointermove", (event) => {
    if (!event.buttons) pressed.delete(event.pointerId);
    if (!pressed.has(event.pointerId)) return;
    const before = gripOf([...pressed.values()]);
    pressed.set(event.pointerId, event);
    const after = gripOf([...pressed.values()]);
    const [dx, dy] = [after.x - before.x, after.y - before.y];
    travelled += Math.hypot(dx, dy);
    jump({ x: camera.x + dx, y: camera.y + dy });
    if (before.spread && after.spread) zoom(after.spread / before.spread, after.x, after.y);
  });
  for (const type of /** @type {const} */ (["pointerup", "pointercancel"]))
    addEventListener(type, (event) => pressed.delete(event.pointerId));
  canvas.addEventListener("click", (event) => {
    if (travelled < LONGEST_CLICK) onClick(event);
    travelled = 0;
  });
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

/** The point between the first two pointers, on the canvas, and their distance. @param {MouseEvent[]} pointers */
function gripOf([first, second = first]) {
  const { left, top } = canvas.getBoundingClientRect();
  return {
    x: (first.clientX + second.clientX) / 2 - left,
    y: (first.clientY + second.clientY) / 2 - top,
    spread: Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY),
  };
}

/** A pinch on a touchpad arrives as a wheel with Ctrl held. @param {WheelEvent} event */
function onWheel(event) {
  event.preventDefault();
  const [dx, dy] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? 24 : 1));
  const { x, y } = gripOf([event]);
  const factor = Math.exp(-Math.max(-25, Math.min(25, dy)) / 100);
  if (event.ctrlKey || event.metaKey) zoom(factor, x, y);
  else jump({ x: camera.x - dx, y: camera.y - dy });
}
