// A block's shared memory over time: a band for each buffer, with its bytes running down and steps to the right.

const BAND_GAP = 4;

class SharedPanel {
  constructor(box, timeline, source, goTo) {
    // Buffers that take turns in the same bytes share a band.
    const bands = new Map();
    timeline.trace.memories.forEach((memory, number) => {
      if (memory.kind !== "shared") return;
      const key = `${memory.offset} ${memory.bytes}`;
      if (!bands.has(key)) bands.set(key, { ...memory, memories: [], names: new Set() });
      bands.get(key).memories.push(number);
      bands.get(key).names.add(memory.name);
    });
    this.bands = [...bands.values()].sort((a, b) => a.offset - b.offset);
    if (this.bands.length === 0) {
      setChildren(box, element("p", { class: "hint" }, "This kernel uses no shared memory."));
      return;
    }

    this.height = BAND_GAP;
    for (const band of this.bands) {
      band.top = this.height;
      band.height = Math.round(clamp((band.bytes / timeline.trace.shared_bytes) * 220, 30, 120));
      this.height += band.height + BAND_GAP;
    }
    const label = (band) =>
      element(
        "div",
        { class: "band", style: `height: ${band.height}px; margin-top: ${BAND_GAP}px` },
        element(
          "span",
          {},
          element("code", {}, [...band.names].join(", ")),
          " ",
          element("small", {}, source.describe(band.line)),
        ),
        element("small", {}, `${formatBytes(band.bytes)} at ${formatCount(band.offset)}`),
      );
    const onclick = (event) =>
      goTo(this.block.first + Math.floor(pointerShare(event)[0] * this.block.steps.length));
    this.canvas = element("canvas", {
      onclick,
      role: "img",
      "aria-label": "Reads, writes and barriers over time",
    });
    setChildren(box, element("div", {}, this.bands.map(label)), this.canvas);
  }

  draw(block, now, fault) {
    if (!this.canvas) return;
    this.block = block;
    const { pen, width, height } = freshCanvas(this.canvas, this.height);
    const column = width / block.steps.length;
    const [read, write, barrier] = ["read", "write", "barrier"].map(color);
    pen.fillStyle = color("well");
    for (const band of this.bands) pen.fillRect(0, band.top, width, band.height);

    block.steps.forEach((step, at) => {
      pen.globalAlpha = at > now ? 0.35 : 1;
      for (const touch of step.touches) {
        pen.fillStyle = touch.wrote ? write : read;
        this.drawTouch(pen, touch, at * column, Math.max(1, column > 4 ? column - 1 : column));
      }
      if (!step.meets) return;
      pen.fillStyle = barrier;
      const [x, thickness] = [(at + 0.5) * column, clamp(column / 2, 1, 2)];
      const dashes = step.ops.barrier
        ? [[0, height]]
        : range(Math.ceil(height / 6)).map((dash) => [dash * 6, 2]);
      for (const [y, length] of dashes) pen.fillRect(x - thickness / 2, y, thickness, length);
    });

    Object.assign(pen, { globalAlpha: 1, strokeStyle: color("accent"), lineWidth: 2 });
    pen.strokeRect(now * column, 1, Math.max(column, 2), height - 2);
    const [memory, byte] = fault?.byte ?? [];
    const band = this.bandOf(memory);
    if (band)
      drawFaultRing(pen, (now + 0.5) * column, band.top + clamp(byte / band.bytes, 0, 1) * band.height);
  }

  bandOf(memory) {
    return this.bands.find((band) => band.memories.includes(memory));
  }

  /** Fills each row of pixels that has a touched byte. */
  drawTouch(pen, touch, x, width) {
    const band = this.bandOf(touch.memory);
    if (!band) return;
    const scale = band.height / band.bytes;
    for (const [first, bytes, pieces, stride] of touch.runs) {
      const isDense = (stride - bytes) * scale < 1;
      const parts = isDense
        ? [[first, (pieces - 1) * stride + bytes]]
        : range(pieces).map((at) => [first + at * stride, bytes]);
      for (const [start, length] of parts) {
        const top = Math.floor(start * scale);
        pen.fillRect(x, band.top + top, width, Math.ceil((start + length) * scale) - top);
      }
    }
  }
}
