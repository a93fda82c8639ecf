// The kernel's source. Traces number the lines of all its files in one sequence, in which 0 is no line.

const TOKEN_KINDS = {
  comment: /\/\/.*/,
  keyword:
    /@\w+|\b(?:kernel|fn|let|var|const|param|shared|record|import|as|if|else|for|in|while|break|continue|return)\b/,
  type: /\b(?:tensor|tile|vec|table|bool|b?f16|f32|f64|[iu](?:8|16|32|64))\b/,
  number: /"[^"]*"|\b\d[\w.]*/,
};
const TOKEN = new RegExp(
  Object.values(TOKEN_KINDS)
    .map((kind) => `(${kind.source})`)
    .join("|"),
  "g",
);

function highlighted(text) {
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(TOKEN)) {
    const kind = Object.keys(TOKEN_KINDS)[match.slice(1).findIndex((group) => group)];
    parts.push(text.slice(done, match.index), element("span", { class: kind }, match[0]));
    done = match.index + match[0].length;
  }
  return element("span", {}, parts, text.slice(done));
}

class Source {
  /** Keeps the files that some stage of the compiler refers to. */
  constructor({ files, stages }) {
    const fileOf = (line) => files.findLast((file) => file.first_line <= line);
    const lines = new Set(stages.flatMap((stage) => stage.lines));
    const used = new Set([files[0], ...[...lines].map(fileOf)]);
    this.files = files.filter((file) => used.has(file));
    this.fileOf = fileOf;
  }

  /** A line's number within its own file. */
  ownNumber(line) {
    return line === 0 ? "" : line - this.fileOf(line).first_line + 1;
  }

  /** "line 12", with the file's name unless it is the kernel's own. */
  describe(line) {
    const file = this.fileOf(line);
    return `line ${this.ownNumber(line)}${file === this.files[0] ? "" : ` of ${file.name.split(/[/\\]/).at(-1)}`}`;
  }
}

class SourcePanel {
  constructor(box, source, pickLine) {
    this.box = box;
    this.rows = new Map();
    const listing = (file) =>
      file.text
        .trimEnd()
        .split(/\r?\n/)
        .map((text, index) => {
          const line = file.first_line + index;
          const row = element(
            "div",
            { class: "row", "data-number": index + 1, onclick: () => pickLine(line) },
            highlighted(text),
          );
          this.rows.set(line, row);
          return row;
        });
    setChildren(
      box,
      source.files.map((file) => [element("div", { class: "file" }, file.name), listing(file)]),
    );
  }

  mark(line, faultyLines = []) {
    for (const row of this.box.querySelectorAll(".current, .faulty")) row.className = "row";
    this.rows.get(line)?.classList.add("current");
    for (const faulty of faultyLines) this.rows.get(faulty)?.classList.add("faulty");
    reveal(this.box, this.rows.get(line));
  }

  /** Shows beside each line how often it occurs in `lines`. */
  showCounts(lines) {
    const counts = new Map();
    for (const line of lines) counts.set(line, (counts.get(line) ?? 0) + 1);
    for (const [line, row] of this.rows) row.dataset.count = counts.has(line) ? `${counts.get(line)}×` : "";
  }
}
