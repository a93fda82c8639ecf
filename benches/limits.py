#!/usr/bin/env python3
"""Measures how quickly `phobos` refuses bad input, and how its cost grows at ten times the usual input.

    benches/limits.py --phobos target/release/phobos [MODEL]

It prints the tables of docs/limits.md. Without a model, it leaves out prompts and conversations.
"""

import argparse
import os
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SENTENCE = "The river ran past the old mill and on to the sea. "  # 13 tokens in SmolLM2
STRING, ARRAY = 8, 9


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    status: int
    errors: str


def measure(command: list[str], typed: str = "") -> Cost:
    """The time is the CPU's, so that other work on the machine hardly counts."""
    with tempfile.TemporaryFile("w+") as keyboard, tempfile.TemporaryFile("w+") as errors:
        keyboard.write(typed)
        keyboard.seek(0)
        environment = os.environ | {"PHOBOS_KERNEL_CACHE_DIR": ""}
        process = subprocess.Popen(
            command, stdin=keyboard, stdout=subprocess.DEVNULL, stderr=errors, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        return Cost(
            usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, process.returncode, errors.read()
        )


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def bad_models(folder: Path) -> Iterator[tuple[str, Path, str]]:
    """Each is a title, a path and what the refusal must say."""
    model, path = (ROOT / "testkit/references/llama.gguf").read_bytes(), folder / "bad.gguf"

    def changed(anchor: str, offset: int, patch: bytes) -> bytes:
        at = model.index(text(anchor)) + len(text(anchor)) + offset
        return model[:at] + patch + model[at + len(patch) :]

    for title, contents, cause in [
        ("A model that is cut off", model[: len(model) // 2], "cut off"),
        ("A damaged count", changed("tokenizer.ggml.tokens", 8, b"\xff" * 8), "over the limit"),
        ("A saved web page", b"<!DOCTYPE html>" + b"<p>" * 100_000, "web page"),
        ("Zero heads", changed("llama.attention.head_count", 4, bytes(4)), "head_count"),
        ("Four billion layers", changed("llama.block_count", 4, struct.pack("<I", 4 * 10**9)), "block_count"),
        ("A billion layers", changed("llama.block_count", 4, struct.pack("<I", 10**9)), "is missing"),
    ]:
        path.write_bytes(contents)
        yield title, path, cause

    long_text = b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + text("a") + struct.pack("<IQ", STRING, 63 << 20)
    with path.open("wb") as file:
        file.writelines([long_text, *[model[-(1 << 20) :]] * 100])
    yield "A damaged length that makes a string of 63 MiB of weights", path, "key 1"

    # Zeros read as empty strings, which take the most memory for their size.
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, 3))
        for key in "abc":
            file.write(text(key) + struct.pack("<IIQ", ARRAY, STRING, 1 << 24))
            file.seek(8 << 24, os.SEEK_CUR)
        file.truncate()
    yield "A header of 384 MiB, all empty strings", path, "over the limit"

    (folder / "config.json").write_text('{"rope_scaling": ' + '{"a": ' * 1_000_000)
    yield "A `config.json` nested a million deep", folder, "config.json"


def bad_kernels(folder: Path) -> Iterator[tuple[str, Path, str]]:
    path, loop = folder / "bad.ph", "for<unroll> {} in range(0, {})".format
    for title, body, cause in [
        ("A kernel nested 100,000 deep", "if n > 0 {" * 100_000, "nests more than"),
        ("A function that calls itself", "f()", "nest more than"),
        ("A loop unrolled four billion times", loop("i", 4 * 10**9) + "{}", "unrolls more than"),
        (
            "Two nested loops, each unrolled 60,000 times",
            f"{loop('i', 60_000)} {{ {loop('j', 60_000)} {{}} }}",
            "too large",
        ),
        (
            "A large tile op, unrolled 60,000 times",
            loop("i", 60_000) + "{ x[i :+ 65536] += 1.0 }",
            "too large",
        ),
        ("The same, 2,000 times", loop("i", 2000) + "{ x[i :+ 65536] += 1.0 }", "too large"),
        ("A kernel of 150,000 lines", "x[0] += 1.0\n" * 150_000, "too large"),
    ]:
        path.write_text(f"fn f() {{ f() }}\nkernel k(x: tensor<f32>[N], n: i32) {{\n{body}\n}}")
        yield title, path, cause


def refusals(phobos: str, folder: Path) -> None:
    print("| Input | CPU seconds | Peak MiB |\n|---|---|---|")
    for cases, command in [
        (bad_models(folder), ["run", "--device", "cpu", "a", "-m"]),
        (bad_kernels(folder), ["compile", "--chip", "sm_90"]),
    ]:
        for title, path, cause in cases:
            cost = measure([phobos, *command, str(path)])
            if cost.status != 1 or cause not in cost.errors or path.name not in cost.errors:
                raise SystemExit(f"{title}: status {cost.status}: {cost.errors[:500]}")
            print(f"| {title} | {cost.seconds:.2f} | {cost.mebibytes:.0f} |", flush=True)


def growth(phobos: str, folder: Path, model: str | None) -> None:
    def kernel(times: int) -> Cost:
        source = (ROOT / "examples/kernels/attention_f16.ph").read_text()
        call = next(line for line in source.splitlines(keepends=True) if "= attend(" in line)
        (folder / "long.ph").write_text(source.replace(call, call * times))
        return measure([phobos, "compile", "--chip", "sm_86", str(folder / "long.ph")])

    run = [phobos, "run", "-m", str(model), "--device", "cpu", "-t", "1", "--temp", "0"]

    def prompt(times: int) -> Cost:
        return measure([*run, "-n", "1", SENTENCE * 40 * times])

    def conversation(times: int) -> Cost:
        return measure([*run, "-n", "8"], f"{SENTENCE}\n" * 10 * times)

    jobs = [("Compiling flash attention to PTX, once or ten times in one kernel", kernel)]
    if model:
        jobs += [("A prompt of 40 or 400 sentences", prompt), ("A chat of 10 or 100 turns", conversation)]
    print("\n| Job | CPU seconds | At ten times | Peak MiB | At ten times |\n|---|---|---|---|---|")
    for title, job in jobs:
        usual, large = job(1), job(10)
        if usual.status or large.status:
            raise SystemExit(f"{title}: {usual.errors}{large.errors}")
        times, sizes = (
            f"{usual.seconds:.2f} | {large.seconds:.2f}",
            f"{usual.mebibytes:.0f} | {large.mebibytes:.0f}",
        )
        print(f"| {title} | {times} | {sizes} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--phobos", required=True)
    parser.add_argument("model", nargs="?")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        refusals(arguments.phobos, Path(folder))
        growth(arguments.phobos, Path(folder), arguments.model)


if __name__ == "__main__":
    main()
