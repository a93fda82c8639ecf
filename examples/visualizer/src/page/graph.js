// The tile ops of a stage as a graph, in which tiles flow downward.

const NODE = { width: 112, height: 34, across: 120, down: 52 };

/** Gives each node a layer below its inputs, and a place in that layer near theirs. */
function layOut(graph) {
  const nodes = new Map(graph.map(([row, inputs]) => [row, { row, inputs }]));
  const earlier = (node) => node.inputs.filter((row) => row < node.row).map((row) => nodes.get(row));
  for (const node of nodes.values())
    node.layer = Math.max(-1, ...earlier(node).map((input) => input.layer)) + 1;
  // Each then sinks to just above its first user, which keeps edges short.
  for (const node of [...nodes.values()].reverse()) {
    const users = [...nodes.values()].filter((other) => earlier(other).includes(node));
    if (users.length) node.layer = Math.min(...users.map((user) => user.layer)) - 1;
  }
  const layers = range(Math.max(...[...nodes.values()].map((node) => node.layer)) + 1).map((layer) =>
    [...nodes.values()].filter((node) => node.layer === layer),
  );
  const widest = Math.max(...layers.map((layer) => layer.length));
  for (const layer of layers) {
    const pull = (node) =>
      earlier(node).length ? sum(earlier(node).map((input) => input.x)) / earlier(node).length : 1e6;
    layer
      .sort((a, b) => pull(a) - pull(b))
      .forEach((node, place) => {
        node.x = (place + 0.5 + (widest - layer.length) / 2) * NODE.across + 30;
        node.y = node.layer * NODE.down + 10;
      });
  }
  return { nodes, width: widest * NODE.across + 60, height: layers.length * NODE.down + 10 };
}

function drawGraph(stage, isCurrent, pickLine) {
  const { nodes, width, height } = layOut(stage.graph);
  const edge = (from, to) => {
    const [start, bend] = [from.y + NODE.height, (NODE.down - NODE.height) * 0.9];
    if (from.row < to.row)
      return svg("path", {
        d: `M${from.x} ${start} C${from.x} ${start + bend} ${to.x} ${to.y - bend} ${to.x} ${to.y}`,
      });
    // A loop carries the tile back to an earlier op.
    const [[x1, y1], [x2, y2]] = [from, to].map((node) => [
      node.x + NODE.width / 2,
      node.y + NODE.height / 2,
    ]);
    const side = Math.max(x1, x2) + 40;
    return svg("path", { class: "back", d: `M${x1} ${y1} C${side} ${y1} ${side} ${y2} ${x2} ${y2}` });
  };
  const box = ({ row, x, y }) => {
    const text = stage.rows[row].trim();
    const [, type = "", op, subject = ""] = text.match(
      /^(?:[^:=]*: (?:tile)?(.*?) = )?(\w+)(?:<@?([^,>.+]*))?/,
    ) ?? [, "", text];
    return svg(
      "g",
      {
        class: `${op} ${isCurrent(row) ? "current" : ""}`,
        transform: `translate(${x} ${y})`,
        onclick: () => pickLine(stage.lines[row]),
      },
      svg("title", {}, text),
      svg("rect", { x: -NODE.width / 2, width: NODE.width, height: NODE.height, rx: 6 }),
      svg("text", { y: type ? 14 : 21 }, `${op} ${subject}`.trim().slice(0, 16)),
      svg("text", { y: 27 }, type.replace(/[<>]/g, "")),
    );
  };
  // It shrinks to fit, as far as its text stays legible.
  const style = `max-width: ${width}px; min-width: ${width * 0.7}px`;
  const edges = [...nodes.values()].map((node) => node.inputs.map((row) => edge(nodes.get(row), node)));
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, style, role: "img", "aria-label": "The flow of tiles" },
    edges,
    [...nodes.values()].map(box),
  );
}
