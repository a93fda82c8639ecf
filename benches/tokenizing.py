#!/usr/bin/env python3
"""Measure how fast `phobos tokenize` encodes, in MB a second of CPU time, at two sizes.

Equal rates at both sizes show that the time is linear. The time to load the vocabulary is taken off; the time
to read the text and to print the ids is not.
"""

import argparse
import random
import resource
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MEGABYTES = (1, 8)
RUNS = 2


def samples() -> dict[str, str]:
    """Each is repeated to size, which flatters nothing: the tokenizer remembers no text."""
    rng = random.Random(1)
    common_hanzi = (
        "的一是不了人我在有他这中大来上国个到说们为子和你地出道也时年得就那要下以生会自着去之过家学对可里后"
    )

    def files(pattern: str) -> str:
        return "".join(path.read_text("utf-8") for path in sorted(ROOT.glob(pattern)))

    return {
        "prose": files("docs/*.md"),
        "code": files("phobos-nn/src/**/*.rs"),
        "Chinese": "".join(
            "".join(rng.choices(common_hanzi, k=rng.randint(4, 20))) + "，" for _ in range(9999)
        ),
        "one word": "the",
        "spaces": " ",
    }


def cpu_seconds(phobos: Path, model: Path, text: bytes) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def run() -> float:
        before = spent()
        command = [str(phobos.absolute()), "tokenize", "-m", str(model)]
        subprocess.run(command, input=text, stdout=subprocess.DEVNULL, check=True)
        return spent() - before

    return min(run() for _ in range(RUNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help="a vocabulary alone will do")
    parser.add_argument("--phobos", type=Path, default=ROOT / "target/release/phobos", help="the binary")
    args = parser.parse_args()
    print("| Model | Text |", *(f"MB/s at {size} MB |" for size in MEGABYTES))
    print("|---|---|" + "--:|" * len(MEGABYTES))
    for model in args.models:
        loading = cpu_seconds(args.phobos, model, b"")
        for name, sample in samples().items():
            unit, rates = sample.encode(), []
            for size in MEGABYTES:
                text = (unit * (size * 10**6 // len(unit) + 1))[: size * 10**6]
                rates.append(size / (cpu_seconds(args.phobos, model, text) - loading))
            print(f"| {model.name} | {name} |", *(f"{rate:.1f} |" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
