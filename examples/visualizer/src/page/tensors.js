// Which part of each tensor a block touches. A tensor is drawn as a matrix, whose rows run over all its outer axes.

/** A run of more pieces than this, which do not lie below one another, is drawn as one. */
const MAX_PIECES = 2048;

const rowElements = (tensor) => tensor.row_stride ?? tensor.shape.at(-1) ?? Infinity;

/** The rectangles [row, column, rows, columns] of elements that a run covers. */
function rectanglesOf(tensor, [first, bytes, pieces, stride]) {
  const [size, width] = [tensor.element_bytes, rowElements(tensor)];
  const piece = (start, length) => {
    const [from, to] = [Math.floor(start / size), Math.ceil((start + length) / size)];
    const [row, column] = [Math.floor(from / width), from % width];
    if (column + to - from <= width) return [[row, column, 1, to - from]];
    const head = column ? width - column : 0;
    const [top, rows, tail] = [
      column ? row + 1 : row,
      Math.floor((to - from - head) / width),
      (to - from - head) % width,
    ];
    return [
      [row, column, 1, head],
      [top, 0, rows, width],
      [top + rows, 0, 1, tail],
    ].filter((it) => it[2] && it[3]);
  };
  const [top, ...wrapped] = piece(first, bytes);
  if (stride === width * size && top[2] === 1 && wrapped.length === 0)
    return [[top[0], top[1], pieces, top[3]]];
  if (pieces > MAX_PIECES) return piece(first, (pieces - 1) * stride + bytes);
  return range(pieces).flatMap((index) => piece(first + index * stride, bytes));
}

const touchRectangles = (tensor, touch) =>
  (touch.rectangles ??= touch.runs.flatMap((run) => rectanglesOf(tensor, run)));

/** The smallest slice that holds a touch, in the language's notation. */
function describeTouch(tensor, touch) {
  const rectangles = touchRectangles(tensor, touch);
  const bounds = (axis) =>
    rectangles.reduce(
      ([least, most], it) => [Math.min(least, it[axis]), Math.max(most, it[axis] + it[axis + 2] - 1)],
      [Infinity, 0],
    );
  const [[top, bottom], columns] = [bounds(0), bounds(1)];
  const outer = tensor.shape.slice(0, -1);
  let spans = false;
  const axes = outer
    .map((size, axis) => {
      const [first, last] = [top, bottom].map(
        (row) => Math.floor(row / product(outer.slice(axis + 1))) % size,
      );
      const indices = spans ? [0, size - 1] : [first, last];
      spans ||= first !== last;
      return indices;
    })
    .concat([columns]);
  const isWhole =
    touch.exact && bytesOf(touch.runs) === product(axes.map(([a, b]) => b - a + 1)) * tensor.element_bytes;
  return `${isWhole ? "" : "parts of "}${tensor.name}[${axes.map(([a, b]) => (a === b ? a : `${a}:${b + 1}`)).join(", ")}]`;
}

class TensorFigure {
  constructor(timeline, memory) {
    this.memory = memory;
    this.tensor = timeline.trace.memories[memory];
    const { name, element: type, shape } = this.tensor;
    const touchesOf = (block) =>
      block.steps.flatMap((step) => step.touches).filter((touch) => touch.memory === memory);
    this.byBlock = new Map(timeline.blocks.map((block) => [block, touchesOf(block)]));
    const reach = () =>
      [...this.byBlock.values()]
        .flat()
        .flatMap((touch) => touchRectangles(this.tensor, touch))
        .reduce((most, [, column, , columns]) => Math.max(most, column + columns), 1);
    this.rows = product(shape.slice(0, -1));
    this.columns = shape.at(-1) ?? reach();
    this.canvas = element("canvas", { role: "img", "aria-label": `The parts of ${name} that are touched` });
    this.caption = element("p");
    const title = element("figcaption", {}, element("b", {}, name), ` ${type}[${shape.join(", ")}]`);
    this.node = element(
      "figure",
      { class: this.rows === 1 ? "flat" : null },
      title,
      this.canvas,
      this.caption,
    );
  }

  draw(step, fault) {
    const { pen, width, height } = freshCanvas(this.canvas, clamp(this.rows * 16, 18, 130));
    const [across, down] = [width / this.columns, height / this.rows];
    const paint = (touch, shade, least = 1) => {
      pen.fillStyle = shade;
      for (const [row, column, rows, columns] of touchRectangles(this.tensor, touch)) {
        // A hairline is left between tiles that are large enough for one.
        const [wide, high] = [columns * across, rows * down].map((size) =>
          Math.max(least, size > 8 ? size - 1 : size),
        );
        pen.fillRect(column * across, row * down, wide, high);
      }
    };
    const [past, read, write, readPale, writePale] = ["past", "read", "write", "read-pale", "write-pale"].map(
      color,
    );
    pen.fillStyle = color("well");
    pen.fillRect(0, 0, width, height);
    for (const [block, touches] of this.byBlock) {
      if (block === step.block) break;
      for (const touch of touches) paint(touch, past);
    }
    for (const touch of this.byBlock.get(step.block)) paint(touch, touch.wrote ? writePale : readPale);
    const now = step.touches.filter((touch) => touch.memory === this.memory);
    for (const touch of now) paint(touch, touch.wrote ? write : read, 2);
    this.caption.textContent = now.length ? describeTouch(this.tensor, now.at(-1)) : "";
    this.caption.style.color = now.at(-1)?.wrote ? write : read;
    if (fault?.byte?.[0] === this.memory) this.drawFault(pen, across, down, fault.byte[1]);
  }

  /** An access outside the tensor is marked at the nearest end. */
  drawFault(pen, across, down, byte) {
    const [index, pitch] = [
      Math.floor(byte / this.tensor.element_bytes),
      Math.min(rowElements(this.tensor), 2 ** 53),
    ];
    const last = (this.rows - 1) * pitch + this.columns - 1;
    const inside = clamp(index, 0, Math.max(last, 0));
    drawFaultRing(pen, ((inside % pitch) + 0.5) * across, (Math.floor(inside / pitch) + 0.5) * down);
    const beyond =
      index < 0 ? `, ${-index} before the first` : index > last ? `, ${index - last} past the last` : "";
    this.caption.textContent = `element ${index}${beyond}`;
    this.caption.style.color = color("bad");
  }
}

function drawFaultRing(pen, x, y) {
  const inside = (position, size) => clamp(position, 7, size / devicePixelRatio - 7);
  pen.beginPath();
  pen.arc(inside(x, pen.canvas.width), inside(y, pen.canvas.height), 6, 0, 2 * Math.PI);
  Object.assign(pen, { fillStyle: color("bad"), strokeStyle: color("panel"), lineWidth: 2 });
  pen.fill();
  pen.stroke();
}
