// Helpers for all the panels. The scripts of this folder are joined into one module, in the order of page.rs.
//
// Nothing here parses markup: whatever comes from a trace reaches the page as a text node or an attribute.

const byId = (id) => document.getElementById(id);

/** Gives a node its attributes, listeners (`onclick`) and children. Those that are null or false are left out. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function setChildren(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

/** Fills `node` with a button for each label, and returns a function that shows one as chosen. */
function buttonGroup(node, labels, choose) {
  const buttons = labels.map((label, index) => element("button", { onclick: () => choose(index) }, label));
  setChildren(node, buttons);
  return (chosen) =>
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
}

/** Scrolls `box` alone, and only if `child` is out of sight, or within `margin` of the top. */
function reveal(box, child, margin = 0) {
  if (!child) return;
  const [outer, inner] = [box.getBoundingClientRect(), child.getBoundingClientRect()];
  if (inner.top < outer.top + margin || inner.bottom > outer.top + box.clientHeight) {
    box.scrollTop += inner.top - outer.top - box.clientHeight / 3;
  }
}

/** Clears a canvas and sizes it for the screen. Its pen then draws in CSS pixels. */
function freshCanvas(canvas, height) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth;
  [canvas.width, canvas.height] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

/** Where a pointer is within its target, from 0 to 1 across and down. */
function pointerShare(event) {
  const box = event.currentTarget.getBoundingClientRect();
  return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height].map((it) =>
    clamp(it, 0, 0.9999),
  );
}

const theme = getComputedStyle(document.documentElement);
const color = (name) => theme.getPropertyValue(`--${name}`);
const warpColor = (warp, lightness = 62) => `hsl(${(warp * 137.5 + 250) % 360} 52% ${lightness}%)`;

const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const product = (numbers) => numbers.reduce((total, number) => total * number, 1);
const formatCount = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatBytes = (bytes) => (bytes < 1024 ? `${bytes} B` : `${+(bytes / 1024).toFixed(1)} KiB`);
const joinWithAnd = (parts) =>
  parts.flatMap((part, at) => [at === 0 ? "" : at === parts.length - 1 ? " and " : ", ", part]);
