// The simulator's trace as one sequence of steps, and each step in words.

const LANES = 32;

/** The thread IR's ops that a step's story mentions, in its order. Loads and stores are told by their memory. */
const OP_STORIES = {
  copy_wait: "wait for earlier cp.async copies",
  copy_async: "start cp.async copies",
  load_box: "start a TMA copy",
  store_box: "start a TMA store",
  copy_bulk: "start a bulk copy",
  load_matrix: "load fragments with ldmatrix",
  mma: "multiply on tensor cores with mma.sync",
  wgmma: "multiply on tensor cores with wgmma",
  wgmma_wait: "wait for earlier wgmmas",
  mbarrier_init: "set up mbarriers",
  mbarrier_arrive: "arrive at an mbarrier",
  shuffle: "trade values between lanes",
  ballot: "vote",
  atomic: "run atomics",
  atomic_shared: "run atomics in shared memory",
  print: "print",
};

class Timeline {
  constructor(trace) {
    this.trace = trace;
    this.steps = [];
    this.blocks = trace.blocks
      .map((record) => {
        const block = {
          index: record.index,
          ended: record.ended,
          first: this.steps.length,
          steps: [...record.steps],
        };
        if (trace.fault && record === trace.blocks.at(-1)) block.steps.push(faultStep(trace.fault, record));
        block.isSummary = block.steps.length === 1 && block.steps[0].line === 0;
        for (const step of block.steps) this.steps.push(Object.assign(step, { block }));
        return block;
      })
      .filter((block) => block.steps.length > 0);
  }

  /** A block's index, without the axes that the grid does not use. */
  blockName(index) {
    const used = index.slice(0, Math.max(1, this.trace.grid.findLastIndex((size) => size > 1) + 1));
    return used.length === 1 ? `${used[0]}` : `(${used.join(", ")})`;
  }

  /** The nearest step past `from`, in a direction of 1 or -1, that passes `test`. */
  seek(from, direction, test) {
    for (let at = from + direction; this.steps[at]; at += direction) {
      if (test(this.steps[at])) return at;
    }
  }

  /** The last step in which one party to the fault ran its line, and touched the byte at fault if there is one. */
  stepOfParty({ block, thread, line }) {
    const [memory, byte] = this.trace.fault.byte ?? [];
    const touchesByte = (touch) => touch.memory === memory && touch.runs.some((run) => runCovers(run, byte));
    const isParty = (step) =>
      !step.isFault && `${step.block.index}` === `${block}` && [line, 0].includes(step.line);
    const ran = (step) => isParty(step) && step.lanes[Math.floor(thread / LANES)];
    const end = this.steps.length;
    return (
      this.seek(end, -1, (step) => ran(step) && step.touches.some(touchesByte)) ?? this.seek(end, -1, isParty)
    );
  }

  /** The parts of a sentence. */
  story(step, source) {
    const place = `Block ${this.blockName(step.block.index)}${step.line ? `, ${source.describe(step.line)}` : ""}: `;
    return [element("b", {}, place), this.action(step)];
  }

  action(step) {
    if (step.isFault) return `the run stops here (${faultCause(this.trace.fault)}).`;
    if (step.ops.barrier && step.line)
      return [whoRuns(step), " reach a barrier, where they wait for each other."];
    if (step.meets) return [whoRuns(step), " wait on an mbarrier, until its phase ends."];
    const touches = (wrote) => {
      const touched = step.touches
        .filter((touch) => touch.wrote === wrote)
        .map((touch) => [this.trace.memories[touch.memory], touch]);
      const tensors = touched
        .filter(([memory]) => memory.kind === "tensor")
        .map((it) => element("code", {}, describeTouch(...it)));
      const shared = sum(
        touched.filter(([memory]) => memory.kind === "shared").map(([, touch]) => bytesOf(touch.runs)),
      );
      const all = shared ? [...tensors, `${formatBytes(shared)} of shared memory`] : tensors;
      return all.length ? [[wrote ? "write " : "read ", joinWithAnd(all)]] : [];
    };
    const names = new Set(step.changes.map(([variable]) => this.trace.variables[variable].name));
    const sets = names.size
      ? [["set ", joinWithAnd([...names].map((name) => element("code", {}, name)))]]
      : [];
    const ops = Object.entries(OP_STORIES)
      .filter(([op]) => step.ops[op])
      .map(([, story]) => story);
    const deeds = [...ops, ...touches(false), ...touches(true), ...sets];
    const list = deeds.length ? deeds.map((deed, at) => [at ? "; " : "", deed]) : "compute";
    const lead = step.line === 0 ? `${plural(step.steps, "step")} are folded into this one, in which ` : "";
    return [
      lead,
      whoRuns(step),
      " ",
      list,
      ". ",
      element("small", {}, plural(step.instructions, "warp instruction")),
    ];
  }
}

/** A step that follows the last one of the block at fault. */
function faultStep(fault, record) {
  const { lanes = [], states = "" } = record.steps.at(-1) ?? {};
  return {
    isFault: true,
    line: fault.parties[0].line,
    lanes,
    states,
    ops: {},
    touches: [],
    changes: [],
    steps: 1,
  };
}

/** The first line of the message, which is the cause. */
const faultCause = (fault) => fault.message.split("\n")[0].replace(/^kernel .*?: /, "");

/** A subject that takes a plural verb. */
function whoRuns(step) {
  const warps = range(step.lanes.length).filter((warp) => step.lanes[warp]);
  const lanes = sum(step.lanes.map((mask) => range(LANES).filter((lane) => (mask >>> lane) & 1).length));
  if (lanes === step.lanes.length * LANES) return `all ${lanes} threads`;
  const which = warps.length === 1 ? `warp ${warps[0]}` : `${warps.length} warps`;
  return lanes === warps.length * LANES
    ? `the lanes of ${which}`
    : `some lanes of ${which} (${lanes} in all)`;
}

// A run is [first byte, bytes of a piece, pieces, distance between pieces].

const bytesOf = (runs) => sum(runs.map(([, bytes, pieces]) => bytes * pieces));

function runCovers([first, bytes, pieces, stride], byte) {
  const piece = pieces > 1 ? Math.min(pieces - 1, Math.floor((byte - first) / stride)) : 0;
  return byte >= first && byte - first - piece * stride < bytes;
}
