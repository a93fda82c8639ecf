// What each warp is doing, and what each of its lanes holds.

const WARP_STATES = { r: "", b: "at barrier", m: "waiting", p: "spinning", x: "ended" };

/** The row and column that some bits stand for: the XOR of those of each. */
function positionOf(bits, number) {
  return bits.reduce(
    ([row, column], [down, across], bit) =>
      (number >> bit) & 1 ? [row ^ down, column ^ across] : [row, column],
    [0, 0],
  );
}

/** The element of a tile in a thread's register, or null if that lies past the tile's edge. */
function elementHeld({ shape, thread_bits, register_bits }, thread, register) {
  const [own, further] = [positionOf(thread_bits, thread), positionOf(register_bits, register)];
  const position = [own[0] ^ further[0], own[1] ^ further[1]];
  return position[0] < shape[0] && position[1] < shape[1] ? position : null;
}

/** For each element of a tile, row by row, the first thread that holds it. */
function ownersOf(variable, threads) {
  const owners = new Uint16Array(product(variable.tile.shape));
  for (let thread = threads - 1; thread >= 0; thread--) {
    for (let register = 0; register < variable.registers; register++) {
      const position = elementHeld(variable.tile, thread, register);
      if (position) owners[position[0] * variable.tile.shape[1] + position[1]] = thread;
    }
  }
  return owners;
}

function typeName({ element: type, registers, tile }) {
  return tile ? `${type}[${tile.shape.join(", ")}]` : registers > 1 ? `vec<${type}, ${registers}>` : type;
}

function formatValue(word, { element: type }) {
  if (!word) return "–";
  if (type === "bool") return word === "1" ? "true" : "false";
  if (!word.includes("e")) return word;
  const number = Number(word);
  return Math.abs(number) >= 1e6 ? number.toExponential() : `${number}`;
}

/** What a block's registers hold after some steps. */
class Holdings {
  constructor(steps) {
    this.words = new Map();
    this.variables = new Set();
    for (const [variable, warp, register, text] of steps.flatMap((step) => step.changes)) {
      const [key, words] = [`${variable} ${warp} ${register}`, text.split(" ")];
      const earlier = this.words.get(key) ?? [];
      // One word stands for every lane, and an empty one for a lane that set nothing.
      this.words.set(
        key,
        range(LANES).map((lane) => words[lane % words.length] || earlier[lane]),
      );
      this.variables.delete(variable);
      this.variables.add(variable);
    }
  }

  word(variable, thread, register) {
    return this.words.get(`${variable} ${Math.floor(thread / LANES)} ${register}`)?.[thread % LANES];
  }
}

class LanesPanel {
  constructor(trace, redraw) {
    this.trace = trace;
    this.redraw = redraw;
    this.thread = trace.fault?.parties[0].thread ?? 0;
    /** The variable that was clicked. With none, the panel follows the one that was set last. */
    this.pinned = null;
    this.cells = range(trace.threads).map((thread) =>
      element("i", {
        title: `thread ${thread}: lane ${thread % LANES}`,
        onclick: () => this.choose({ thread }),
      }),
    );
    this.states = range(Math.ceil(trace.threads / LANES)).map(() => element("span"));
    setChildren(
      byId("warps"),
      this.states.map((state, warp) =>
        element(
          "div",
          { class: "warp", style: `--warp: ${warpColor(warp)}` },
          element("span", {}, `warp ${warp}`),
          this.cells.slice(warp * LANES, (warp + 1) * LANES),
          state,
        ),
      ),
    );
  }

  choose(choice) {
    Object.assign(this, choice);
    this.redraw();
  }

  draw(step, now, fault) {
    const parties = (fault?.parties ?? []).filter((party) => `${party.block}` === `${step.block.index}`);
    this.cells.forEach((cell, thread) => {
      cell.classList.toggle(
        "active",
        Boolean((step.lanes[Math.floor(thread / LANES)] >>> (thread % LANES)) & 1),
      );
      cell.classList.toggle(
        "faulty",
        parties.some((party) => party.thread === thread),
      );
      cell.classList.toggle("chosen", thread === this.thread);
    });
    this.states.forEach((state, warp) => (state.textContent = WARP_STATES[step.states[warp]] ?? ""));

    const holdings = new Holdings(step.block.steps.slice(0, now + 1));
    const byAge = [...holdings.variables];
    const latest = byAge.findLast((number) => this.trace.variables[number].tile) ?? byAge.at(-1);
    const shown = holdings.variables.has(this.pinned) ? this.pinned : latest;
    this.drawVariables(step, holdings, shown);
    this.drawTile(this.trace.variables[shown]);
    this.drawRegisters(holdings, shown);
  }

  drawVariables(step, holdings, shown) {
    const box = byId("variables");
    if (holdings.variables.size === 0) {
      const reason = step.block.isSummary
        ? "This block's values were not kept."
        : "No variable has been set yet.";
      setChildren(box, element("p", { class: "hint" }, reason));
      return;
    }
    const changed = new Set(step.changes.map(([variable]) => variable));
    const row = (number) => {
      const variable = this.trace.variables[number];
      const values = range(variable.registers_kept).map((register) =>
        this.valueText(holdings, number, this.thread, register),
      );
      const onclick = () => this.choose({ pinned: this.pinned === number ? null : number });
      return element(
        "tr",
        { "aria-selected": number === shown, onclick },
        element("td", {}, variable.name),
        element("td", {}, typeName(variable)),
        element("td", { class: changed.has(number) ? "changed" : null }, values.join(", ")),
      );
    };
    const heads = [
      ["Variable", 24],
      ["Type", 31],
      [`In thread ${this.thread}`, 45],
    ];
    const head = element(
      "tr",
      {},
      heads.map(([text, width]) => element("th", { style: `width: ${width}%` }, text)),
    );
    setChildren(box, element("table", {}, head, [...holdings.variables].sort((a, b) => a - b).map(row)));
    reveal(box, box.querySelector(".changed"), head.offsetHeight);
  }

  valueText(holdings, number, thread, register) {
    const variable = this.trace.variables[number];
    const isHeld = !variable.tile || elementHeld(variable.tile, thread, register);
    return formatValue(isHeld && holdings.word(number, thread, register), variable);
  }

  /** Colours each element by its warp, and marks those of the chosen thread. */
  drawTile(variable) {
    const figure = byId("tile");
    figure.hidden = !variable?.tile;
    if (figure.hidden) return;
    const [rows, columns] = variable.tile.shape;
    const owners = (variable.owners ??= ownersOf(variable, this.trace.threads));
    const onclick = (event) => {
      const [x, y] = pointerShare(event);
      this.choose({ thread: owners[Math.floor(y * rows) * columns + Math.floor(x * columns)] });
    };
    const own = range(variable.registers)
      .map((register) => elementHeld(variable.tile, this.thread, register))
      .filter(Boolean);
    const canvas = element("canvas", {
      onclick,
      role: "img",
      "aria-label": `Which warp holds each element of ${variable.name}`,
    });
    const caption = `, coloured by warp. Thread ${this.thread} holds the ${plural(own.length, "dark element")}.`;
    setChildren(figure, canvas, element("figcaption", {}, element("code", {}, variable.name), caption));

    const { pen, width, height } = freshCanvas(canvas, clamp(rows * 16, 24, 190));
    const [across, down] = [width / columns, height / rows];
    pen.imageSmoothingEnabled = false;
    pen.drawImage((variable.picture ??= paintOwners(owners, rows, columns)), 0, 0, width, height);
    pen.fillStyle = "#11131a";
    for (const [row, column] of own)
      pen.fillRect(column * across, row * down, Math.max(across, 2), Math.max(down, 2));
  }

  /** A table of the chosen warp's registers, with a column for each lane. */
  drawRegisters(holdings, number) {
    const [box, variable] = [byId("registers"), this.trace.variables[number]];
    box.hidden = !variable;
    if (!variable) return;
    const warp = Math.floor(this.thread / LANES);
    const threads = range(LANES).map((lane) => warp * LANES + lane);
    const cell = (thread, register) => {
      const position = variable.tile && elementHeld(variable.tile, thread, register);
      const attributes = {
        class: thread === this.thread ? "chosen" : null,
        title: position && `${variable.name}[${position.join(", ")}]`,
      };
      return element("td", attributes, this.valueText(holdings, number, thread, register));
    };
    const table = element(
      "table",
      {},
      element(
        "tr",
        {},
        element("th", {}, "lane"),
        range(LANES).map((lane) => element("th", {}, lane)),
      ),
      range(variable.registers_kept).map((register) =>
        element(
          "tr",
          {},
          element("th", {}, `r${register}`),
          threads.map((thread) => cell(thread, register)),
        ),
      ),
    );
    const { registers, registers_kept: kept } = variable;
    const part = kept < registers ? `: the first ${kept} of each lane's ${registers} registers` : "";
    const scroll = element("div", { class: "scroll" }, table);
    setChildren(
      box,
      element("p", { class: "hint" }, element("code", {}, variable.name), ` in warp ${warp}${part}`),
      scroll,
    );
    scroll.scrollLeft = table.querySelector(".chosen").offsetLeft - scroll.clientWidth / 2;
  }
}

/** A canvas with a pixel for each element. Neighbouring lanes differ a little in shade. */
function paintOwners(owners, rows, columns) {
  const [width, height] = [columns, rows].map((size) => Math.min(size, 1024));
  const picture = element("canvas", { width, height });
  const pen = picture.getContext("2d");
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const thread = owners[Math.floor((y * rows) / height) * columns + Math.floor((x * columns) / width)];
      pen.fillStyle = warpColor(Math.floor(thread / LANES), 66 + (thread % 2) * 5);
      pen.fillRect(x, y, 1, 1);
    }
  }
  return picture;
}
