// Unpacks the traces, and switches between views and chips.

async function unpackTraces() {
  const bytes = Uint8Array.from(atob(byId("traces").textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

class Page {
  constructor({ kernel, inputs, chips }) {
    document.title = `${kernel} · Phobos`;
    byId("kernel").textContent = kernel;
    byId("inputs").textContent = inputs;
    this.chips = chips;
    this.showsRun = true;
    this.markView = buttonGroup(byId("views"), ["Run", "Compiler"], (view) => this.switchView(view === 0));
    this.markChip = buttonGroup(
      byId("chips"),
      chips.map((chip) => chip.name),
      (chip) => this.switchChip(chip),
    );
    const faulty = chips.findLastIndex((chip) => chip.view.run?.fault);
    this.switchChip(faulty >= 0 ? faulty : chips.findLastIndex((chip) => chip.view.run));

    addEventListener("keydown", (event) => this.press(event));
    addEventListener("resize", () => this.draw());
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
  }

  switchView(showsRun) {
    this.run.setPlaying(false);
    this.showsRun = showsRun;
    if (!showsRun && !this.compiler.line)
      this.compiler.line = this.run.timeline.steps[this.run.at]?.line ?? 0;
    this.draw();
  }

  switchChip(number) {
    this.run?.setPlaying(false);
    this.markChip(number);
    const chip = this.chips[number];
    this.error = chip.view.error;
    if (!this.error) {
      const source = new Source(chip.view.compiler);
      this.run = new RunView(chip.view.run, source, this.run);
      this.compiler = new CompilerView(this.chips, chip, source, this.compiler, (other) =>
        this.switchChip(other),
      );
    }
    this.draw();
  }

  get view() {
    return this.error ? null : this.showsRun ? this.run : this.compiler;
  }

  draw() {
    this.markView(this.showsRun ? 0 : 1);
    byId("error").hidden = !this.error;
    byId("error").textContent = this.error ?? "";
    byId("run").hidden = this.view !== this.run;
    byId("compiler").hidden = this.view !== this.compiler;
    this.view?.draw();
  }

  press(event) {
    const isForControl = event.key === " " && event.target.matches("button, summary");
    const action = this.view?.keys(event.shiftKey)[event.key];
    if (!action || isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}

new Page(await unpackTraces());
