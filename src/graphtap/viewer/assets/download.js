// Saves the view as SVG.
import { scene } from "./camera.js";
import { html, svg } from "./dom.js";
import { get } from "./model.js";

const PAINT = ["fill", "stroke", "stroke-width", "stroke-dasharray", "stroke-linecap", "opacity"];
const TYPE = ["fill", "opacity", "font-family", "font-size", "font-weight", "dominant-baseline"];

/** Other programs read no `color()`. @param {string} value */
function portable(value) {
  const channels = value.match(/^color\(srgb (\S+) (\S+) ([^ )]+)/)?.slice(1);
  return channels ? `rgb(${channels.map((channel) => Math.round(255 * Number(channel)))})` : value;
}

/** The view as a file that needs no style sheet. */
function asFile() {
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
  for (const target of copy.querySelectorAll(".reach")) target.remove();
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

export function download() {
  const href = URL.createObjectURL(new Blob([asFile()], { type: "image/svg+xml" }));
  html("a", { href, download: `${get("headline", 0).replace(/[^\w.-]+/g, "_")}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
