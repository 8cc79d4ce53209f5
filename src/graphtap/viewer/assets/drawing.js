// Turns boxes into SVG.
import { svg, textWidth } from "./dom.js";
import { measure, ROW } from "./geometry.js";
import { boxOf, data, get, isRepeat, parents, state } from "./model.js";
import { heatOf, overlay } from "./overlays.js";

/**
 * @typedef {import("./geometry.js").Box} Box
 * @typedef {import("./geometry.js").Wire} Wire
 * @typedef {import("./geometry.js").Word} Word
 * @typedef {{ x: number, y: number, width: number, height: number }} Area
 * @typedef {{ frames: Element[], wires: Element[], labels: Element[], boxes: Element[] }} Layers
 */

/** @type {Map<number, Area>} Where each drawn item is, in reading order. */
export const areas = new Map();

/** @param {number} w @param {number} h @param {number} r */
function rounded(w, h, r) {
  const corner = `a${r},${r} 0 0 1`;
  return `M${r},0H${w - r}${corner} ${r},${r}V${h - r}${corner} ${-r},${r}H${r}${corner} ${-r},${-r}V${r}${corner} ${r},${-r}Z`;
}

/** @type {Record<string, (w: number, h: number) => [outline: string, trim?: string]>} */
const SHAPES = {
  input: (w, h) => [rounded(w, h, h / 2)],
  output: (w, h) => [rounded(w, h, h / 2)],
  op: (w, h) => [rounded(w, h, 3)],
  aten: (w, h) => [rounded(w, h, 0)],
  check: (w, h) => [`M10,0H${w - 10}L${w},${h / 2}L${w - 10},${h}H10L0,${h / 2}Z`],
  extension: (w, h) => [`M7,0H${w - 7}L${w},7V${h - 7}L${w - 7},${h}H7L0,${h - 7}V7Z`],
  function: (w, h) => [rounded(w, h, 2), `M4,0V${h}M${w - 4},0V${h}`],
  state: (w, h) => [
    `M5,0H${w - 5}a5,${h / 2} 0 0 1 0,${h}H5a5,${h / 2} 0 0 1 0,${-h}Z`,
    `M${w - 5},0a5,${h / 2} 0 0 0 0,${h}`,
  ],
};

/** @param {string} look @param {number} width @param {number} height */
export function shapeOf(look, width, height) {
  const [outline, trim] = SHAPES[look]?.(width, height) ?? [rounded(width, height, 8)];
  const copies = look === "repeat" ? [6, 3] : [];
  return [
    ...copies.map((by) =>
      svg("path", { class: "shape", d: outline, transform: `translate(${by},${by * 0.7})` }),
    ),
    svg("path", { class: "shape", d: outline }),
    ...(trim ? [svg("path", { class: "trim", d: trim })] : []),
  ];
}

/** @param {Word} word */
function drawWord({ text, font, x, width }) {
  const y = ROW / 2;
  if (font === "pager") {
    const step = text === "next" ? 1 : -1;
    return svg(
      "g",
      {
        class: "pager",
        "data-step": step,
        "aria-label": `${text} instance`,
        transform: `translate(${x + 9},${y})`,
      },
      svg("rect", { x: -9, y: -10, width, height: 20, rx: 5 }),
      svg("path", { class: "sign", d: `M${-2 * step},-4L${2 * step},0L${-2 * step},4` }),
    );
  }
  if (font !== "tag") return svg("text", { class: font, x, y }, text);
  const kind = text.startsWith("writes") ? "" : text.startsWith("reads") ? "port" : "flag";
  const pill = svg("rect", { x, y: y - 9, width, height: 18, rx: 9 });
  return svg("g", { class: `tag ${kind}` }, pill, svg("text", { x: x + 6, y }, text));
}

/** @param {number} item */
function holdsCulprit(item) {
  let inner = overlay.current?.notes?.[0]?.[0] ?? 0;
  while (inner > item) inner = parents[inner];
  return inner === item;
}

/** @param {Box} box @param {number} x @param {number} y */
function drawBox(box, x, y) {
  const { item, width, height } = box;
  const [look, isOpen, opens] = [
    get("look", item),
    box.children.length > 0,
    data.columns.children[item] > 0,
  ];
  const heat = isOpen || look === "input" || look === "output" ? 0 : heatOf(item);
  const flags = {
    open: isOpen,
    selected: item === boxOf(state.selected),
    found: state.found?.[item] && (!isOpen || state.found[item] > 1),
    heated: overlay.current,
    hot: heat,
    culprit: !isOpen && holdsCulprit(item),
  };
  const classes = Object.entries(flags).flatMap(([name, isOn]) => (isOn ? [name] : []));
  return svg(
    "g",
    {
      class: ["node item", look, get("phase", item), ...classes].join(" "),
      transform: `translate(${x},${y})`,
      role: "treeitem",
      "data-item": item,
      ...(heat ? { style: `--heat:${Math.round(4 + 52 * heat)}%` } : {}),
      ...(opens ? { "aria-expanded": String(isOpen) } : {}),
    },
    ...shapeOf(isOpen && !isRepeat(item) && look !== "part" ? "module" : look, width, height),
    ...(opens ? [svg("path", { class: "sign", d: isOpen ? "M10,14h8" : "M10,14h8M14,10v8" })] : []),
    ...box.words.map(drawWord),
  );
}

/** Straight down through each row, and an S-bend in each gap. @param {Wire} wire @param {string} classes @param {number} dx @param {number} dy */
function drawWire({ edge, points, hasTip }, classes, dx, dy) {
  const access = edge[4];
  const pointsDown = hasTip && access !== 1;
  const moved = points.map(([x, y]) => [x + dx, y + dy]);
  const [[startX, startY], [endX, endY]] = [moved[0], moved[moved.length - 1]];
  if (pointsDown) moved[moved.length - 1][1] -= 5;
  const steps = moved.slice(1).map(([x, y], index) => {
    const [fromX, fromY] = moved[index];
    return x === fromX ? `V${y}` : `C${fromX},${y - 2} ${x},${fromY + 2} ${x},${y}`;
  });
  return [
    svg("path", { class: `edge ${classes}`, d: `M${startX},${startY}${steps.join("")}` }),
    ...(pointsDown
      ? [svg("path", { class: `tip ${classes}`, d: `M${endX},${endY}l-3.5,-6.5h7Z` })]
      : []),
    ...(access & 1
      ? [svg("path", { class: `tip ${classes}`, d: `M${startX},${startY}l-3.5,6.5h7Z` })]
      : []),
  ];
}

/** How many edges pass behind a label that hangs from `y`. @param {Wire[]} wires @param {number} left @param {number} right @param {number} y */
function crossings(wires, left, right, y) {
  return wires.filter(({ points }) =>
    points.slice(1).some(([toX, toY], index) => {
      const [fromX, fromY] = points[index];
      return (
        fromY < y + 14 && toY > y + 4 && Math.min(fromX, toX) < right && Math.max(fromX, toX) > left
      );
    }),
  ).length;
}

/** Beside the start of a wire, on the clearer side. @param {string} text @param {Wire} wire @param {Box} box @param {number} dx @param {number} dy */
function drawLabel(text, wire, box, dx, dy) {
  const [[x, y], width] = [wire.points[0], textWidth(text, "label")];
  const [onRight, onLeft] = [x + 7, x - 7 - width].map((left) =>
    crossings(box.wires, left, left + width, y),
  );
  const left = dx + (onLeft < onRight ? x - 7 - width : x + 7);
  const backing = svg("rect", {
    class: "backing",
    x: left - 2,
    y: dy + y + 5,
    width: width + 4,
    height: 13,
    rx: 3,
  });
  return [
    ...(onLeft && onRight ? [backing] : []),
    svg("text", { class: "label", x: left, y: dy + y + 12 }, text),
  ];
}

/** @param {Box} box @param {number} x @param {number} y @param {Layers} layers */
function drawInside(box, x, y, layers) {
  areas.set(box.item, { x, y, width: box.width, height: box.height });
  if (box.item) (box.children.length ? layers.frames : layers.boxes).push(drawBox(box, x, y));
  for (const wire of box.wires) {
    const [source, , target, , access] = wire.edge;
    const isLit = [source, target].some((index) => box.children[index]?.item === state.selected);
    layers.wires.push(
      ...drawWire(
        wire,
        access ? "access" : isLit && !state.open.has(state.selected) ? "lit" : "",
        x,
        y,
      ),
    );
  }
  box.children.forEach((child, index) => {
    const leaving = box.wires.filter(({ edge }) => edge[0] === index && !edge[4]);
    if (child.children.length) {
      for (const wire of leaving)
        if (wire.edge[6]) layers.labels.push(...drawLabel(wire.edge[6], wire, box, x, y));
    } else if (leaving.length)
      layers.labels.push(...drawLabel(get("label", child.item), leaving[0], box, x, y));
    drawInside(child, x + child.x, y + child.y, layers);
  });
}

/** @param {Box} box @returns {number} */
function hottestIn(box) {
  return box.children.length
    ? Math.max(...box.children.map(hottestIn))
    : (overlay.current?.amounts?.[box.item] ?? 0);
}

/** From the selected gradient to whichever box stands for its forward op. @param {number} forward */
function drawGradientLink(forward) {
  let item = forward;
  while (!areas.has(item)) item = parents[item];
  const ends = [areas.get(state.selected), item ? areas.get(item) : undefined];
  const [a, b] = ends.map((area) => area && [area.x, area.y + ROW / 2]);
  if (!a || !b) return [];
  const bow = Math.min(a[0], b[0]) - 90;
  return [svg("path", { class: "edge gradient", d: `M${a}C${bow},${a[1]} ${bow},${b[1]} ${b}` })];
}

/** @param {Element} scene @param {number} forward  The forward op of the selected item, or 0. */
export function draw(scene, forward) {
  /** @type {Layers} */
  const layers = { frames: [], wires: [], labels: [], boxes: [] };
  areas.clear();
  const root = measure(0);
  overlay.hottest = hottestIn(root);
  drawInside(root, 0, 0, layers);
  layers.wires.push(...drawGradientLink(forward));
  const fragment = document.createDocumentFragment();
  for (const element of Object.values(layers).flat()) fragment.append(element);
  scene.replaceChildren(fragment);
}

const PAINT = ["fill", "stroke", "stroke-width", "stroke-dasharray", "stroke-linecap", "opacity"];
const TYPE = ["fill", "opacity", "font-family", "font-size", "font-weight", "dominant-baseline"];

/** Other programs read no `color()`. @param {string} value */
function portable(value) {
  const channels = value.match(/^color\(srgb (\S+) (\S+) ([^ )]+)/)?.slice(1);
  return channels ? `rgb(${channels.map((channel) => Math.round(255 * Number(channel)))})` : value;
}

/** The view as a file that needs no style sheet. @param {SVGGraphicsElement} scene */
export function asFile(scene) {
  const copy = /** @type {Element} */ (scene.cloneNode(true));
  const copies = copy.querySelectorAll("path, rect, text");
  scene.querySelectorAll("path, rect, text").forEach((element, index) => {
    const style = getComputedStyle(element);
    for (const name of element.tagName === "text" ? TYPE : PAINT) {
      copies[index].setAttribute(
        name,
        portable(style.getPropertyValue(name)).replace("rgba(0, 0, 0, 0)", "none"),
      );
    }
  });
  copy.removeAttribute("transform");
  const bounds = scene.getBBox();
  const area = {
    x: bounds.x - 16,
    y: bounds.y - 16,
    width: bounds.width + 32,
    height: bounds.height + 32,
  };
  const paper = svg("rect", { ...area, fill: getComputedStyle(document.body).backgroundColor });
  const size = { viewBox: Object.values(area).join(" "), width: area.width, height: area.height };
  return new XMLSerializer().serializeToString(svg("svg", size, paper, copy));
}
