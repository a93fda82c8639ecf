// The view of the run: the controls that move through it, and the panels that show one step.

const PLAY_MILLISECONDS = 350;

class RunView {
  /** `earlier` is the view for the chip before, whose block and line this one starts at. */
  constructor(trace, source, earlier) {
    this.trace = trace;
    this.source = source;
    this.timeline = new Timeline(trace);
    const { steps, blocks } = this.timeline;
    const goTo = (at) => this.goTo(at);

    this.sourcePanel = new SourcePanel(byId("run-source"), source, (line) => {
      const isThere = (step) => step.line === line;
      goTo(this.timeline.seek(this.at, 1, isThere) ?? this.timeline.seek(-1, 1, isThere));
    });
    this.figures = range(trace.memories.length)
      .filter((memory) => trace.memories[memory].kind === "tensor")
      .map((memory) => new TensorFigure(this.timeline, memory));
    setChildren(
      byId("tensors"),
      this.figures.map((figure) => figure.node),
    );
    this.sharedPanel = new SharedPanel(byId("shared"), this.timeline, source, goTo);
    this.lanesPanel = new LanesPanel(trace, () => this.draw());
    const names = blocks.map((block) => `block ${this.timeline.blockName(block.index)}`);
    this.markBlock = buttonGroup(byId("blocks"), names, (number) => goTo(blocks[number].first));
    blocks.forEach((block, number) =>
      byId("blocks").children[number].classList.toggle("summary", block.isSummary),
    );

    byId("launch").textContent =
      `${plural(product(trace.grid), "block")} of ${trace.threads} threads. Click one to follow it.`;
    byId("slider").max = Math.max(steps.length - 1, 0);
    byId("slider").oninput = (event) => goTo(Number(event.target.value));
    byId("back").onclick = () => goTo(this.at - 1);
    byId("forward").onclick = () => goTo(this.at + 1);
    byId("play").onclick = () => this.setPlaying(!this.timer);
    byId("printed").hidden = trace.printed.length === 0;
    byId("printed").lastChild.textContent = trace.printed.join("\n");
    this.explainSampling();
    this.explainFault();

    const last = earlier?.timeline.steps[earlier.at];
    const isSamePlace = (step) => `${step.block.index}` === `${last?.block.index}` && step.line === last.line;
    this.at = trace.fault ? steps.length - 1 : (this.timeline.seek(-1, 1, isSamePlace) ?? 0);
  }

  explainSampling() {
    const {
      trace,
      timeline: { blocks },
    } = this;
    const summaries = blocks.filter((block) => block.isSummary).length;
    const left = product(trace.grid) - blocks.length;
    const facts = [
      `${formatCount(blocks.length - summaries)} of ${plural(product(trace.grid), "block")} can be followed step by step`,
      summaries > 0 && `${formatCount(summaries)} are one step each`,
      left > 0 && `${formatCount(left)} are not shown`,
      blocks.some((block) => !block.isSummary && block.steps.some((step) => step.line === 0)) &&
        "the middle of a long block is folded into one step",
      this.timeline.steps.some((step) => step.touches.some((touch) => !touch.exact)) &&
        "scattered accesses are drawn roughly",
    ];
    byId("sampled").hidden = !trace.sampled;
    setChildren(
      byId("sampled"),
      element("b", {}, "This run is sampled: "),
      facts.filter(Boolean).join("; "),
      ". The simulator checked every step that it ran.",
    );
  }

  explainFault() {
    const { fault } = this.trace;
    byId("fault").hidden = !fault;
    if (!fault) return;
    const button = (party, number) => {
      const at = number === 0 ? this.timeline.steps.length - 1 : this.timeline.stepOfParty(party);
      const who = `block ${this.timeline.blockName(party.block)}${party.thread == null ? "" : `, thread ${party.thread}`}`;
      const label = `${number === 0 ? "Go to the fault" : "Go to the other side"}: ${who}, ${this.source.describe(party.line)}`;
      return element("button", { onclick: () => this.goTo(at), disabled: at == null ? "" : null }, label);
    };
    const report = element(
      "details",
      {},
      element("summary", {}, "The simulator's report"),
      element("pre", {}, fault.message),
    );
    setChildren(
      byId("fault"),
      element("b", {}, "Fault — ", faultCause(fault)),
      fault.parties.map(button),
      report,
    );
  }

  goTo(at) {
    if (at == null) return;
    this.at = clamp(at, 0, this.timeline.steps.length - 1);
    this.draw();
  }

  setPlaying(playing) {
    clearInterval(this.timer);
    const isAtEnd = () => this.at >= this.timeline.steps.length - 1;
    if (playing && isAtEnd()) this.goTo(0);
    this.timer =
      playing &&
      setInterval(() => (isAtEnd() ? this.setPlaying(false) : this.goTo(this.at + 1)), PLAY_MILLISECONDS);
    byId("play").textContent = playing ? "Pause" : "Play";
  }

  /** What each key does. */
  keys(shifted) {
    const { timeline, at } = this;
    const step = (direction) =>
      this.goTo(shifted ? timeline.seek(at, direction, (it) => it.meets) : at + direction);
    const block = (direction) => this.goTo(timeline.seek(at, direction, (it) => it === it.block.steps[0]));
    return {
      ArrowLeft: () => step(-1),
      ArrowRight: () => step(1),
      "[": () => block(-1),
      "]": () => block(1),
      Home: () => this.goTo(0),
      End: () => this.goTo(Infinity),
      " ": () => this.setPlaying(!this.timer),
    };
  }

  draw() {
    const { timeline, at } = this;
    const step = timeline.steps[at];
    byId("slider").value = at;
    byId("position").textContent = step
      ? `${formatCount(at + 1)} / ${formatCount(timeline.steps.length)}`
      : "";
    setChildren(byId("story"), step ? timeline.story(step, this.source) : "The launch runs no instruction.");
    this.drawOverview();
    if (!step) return;

    const { fault: anyFault } = this.trace;
    const isParty =
      step.isFault || anyFault?.parties.slice(1).some((party) => timeline.stepOfParty(party) === at);
    const [fault, now] = [isParty ? anyFault : null, at - step.block.first];
    this.sourcePanel.mark(
      step.line,
      fault?.parties.map((party) => party.line),
    );
    this.markBlock(timeline.blocks.indexOf(step.block));
    reveal(byId("blocks"), byId("blocks").querySelector("[aria-pressed=true]"));
    for (const figure of this.figures) figure.draw(step, fault);
    this.sharedPanel.draw(step.block, now, fault);
    this.lanesPanel.draw(step, now, fault);
  }

  /** The slider's track: a stripe for each block, with its reads and writes of tensors above and its barriers below. */
  drawOverview() {
    const { steps, blocks } = this.timeline;
    const { pen, width, height } = freshCanvas(byId("overview"), 22);
    const column = width / Math.max(steps.length - 1, 1);
    const shades = Object.fromEntries(
      ["well", "rule", "read", "write", "barrier", "bad"].map((name) => [name, color(name)]),
    );
    const mark = (shade, x, y, wide, high) => {
      pen.fillStyle = shades[shade];
      pen.fillRect(x, y, wide, high);
    };
    blocks.forEach((block, number) =>
      mark(number % 2 ? "rule" : "well", (block.first - 0.5) * column, 0, width + column, height),
    );
    const thickness = clamp(column - 1, 1, 4);
    steps.forEach((step, at) => {
      const x = at * column - thickness / 2;
      const touches = step.touches.filter((touch) => this.trace.memories[touch.memory].kind === "tensor");
      if (touches.length) mark(touches.some((touch) => touch.wrote) ? "write" : "read", x, 3, thickness, 7);
      if (step.meets) mark("barrier", x, 12, thickness, 7);
      if (step.isFault) mark("bad", at * column - 8, 0, 8, height);
    });
  }
}
