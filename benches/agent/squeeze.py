"""Takes a part of the card from the server, through `phobos rival`."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from engines import Failure


@dataclass(frozen=True)
class Taken:
    bytes: int
    slowest_return_seconds: float
    """The longest that the server took to make room for a piece."""


@dataclass(frozen=True)
class Rival:
    process: subprocess.Popen[bytes]

    def line(self) -> str:
        assert self.process.stdout
        if line := self.process.stdout.readline():
            return line.decode(errors="replace").strip()
        raise Failure(f"`phobos rival`, which squeezes the card, exited with {self.process.wait()}")

    def take(self) -> Taken:
        assert self.process.stdin
        with suppress(OSError):  # If it has gone, reading says how.
            self.process.stdin.write(b"\n")
        said = self.line()
        try:
            size, seconds = said.split()
            return Taken(int(size), float(seconds))
        except ValueError as error:
            raise Failure(f"the report of `phobos rival` is garbled: {said}") from error

    def release(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.line()


@dataclass(frozen=True)
class Squeeze:
    program: Path
    card: int
    size: int
    leave: int | None

    @contextmanager
    def start(self, *sizes: int) -> Iterator[Rival]:
        command = [str(word) for word in [self.program, "rival", self.card, *sizes]]
        with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                rival = Rival(process)
                rival.line()
                yield rival
            finally:
                process.kill()

    @contextmanager
    def prepare(self) -> Iterator[Rival]:
        """A rival exits seconds after its release, so a second one holds the filling to the replay's end."""
        with ExitStack() as rivals:
            rival = rivals.enter_context(self.start(self.size))
            if self.leave is not None:
                rivals.enter_context(self.start(0, self.leave))
            yield rival
