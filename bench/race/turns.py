"""Runs contenders one at a time, each in a fresh process, and checks the bytes of every run."""

import contextlib
import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from typing import IO, Any

from bench import report
from bench.checkpoints import Checkpoint
from bench.process import measure
from bench.race.field import COPIES, READS, Entry

# Frameworks take seconds to import. This many do it together, before any of them is timed.
AT_ONCE = 8


class Waiting:
    """A runner that does its imports and then sleeps until its turn."""

    def __init__(self, entry: Entry, stack: contextlib.ExitStack) -> None:
        self.log: IO[str] = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.process = stack.enter_context(
            subprocess.Popen(
                entry.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env={**os.environ, **entry.env},
                text=True,
            )
        )
        stack.callback(self.process.kill)
        self.ready = False

    def await_imports(self, timeout: float | None) -> None:
        """One that is not ready in time is killed, so that it cannot disturb the others' runs."""
        assert self.process.stdout is not None
        self.ready = bool(select.select([self.process.stdout], [], [], timeout)[0])
        if self.ready:
            self.process.stdout.readline()
        else:
            self.process.kill()

    def run(self, timeout: float | None) -> Any:
        if not self.ready:
            raise TimeoutError("its imports had not ended in time")
        try:
            output, _ = self.process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise TimeoutError(f"it had not ended after {timeout:.0f} s") from None
        if self.process.returncode == 0:
            return json.loads(output)
        self.log.seek(0)
        last = self.log.read().strip().rpartition("\n")[2]
        raise RuntimeError(last or f"exit status {self.process.returncode}")


def rate_of(entry: Entry, output: Any, checkpoint: Checkpoint) -> float:
    """In GB/s. RuntimeError if the bytes are wrong."""
    if entry.contender == COPIES:
        return float(output["bytes"] / output["seconds"] / 1e9)
    if entry.contender != READS:
        checkpoint.check(output["shards"])
    elif output["sha256"] != checkpoint.file_digest:
        raise RuntimeError("it read wrong bytes")
    return float(checkpoint.tensor_bytes / output["seconds"] / 1e9)


def take_turns(
    turns: Sequence[Entry],
    checkpoint: Checkpoint,
    prepare: Callable[[], None],
    timeout: Callable[[], float | None] = lambda: None,
) -> Generator[tuple[Entry, Exception | None], None, None]:
    """Adds a rate to each, in order. Yields each after its turn, with its error if it failed.

    `timeout` gives the seconds that the next run, or the next batch of imports, may take.
    """
    while turns:
        waiting = [i for i, entry in enumerate(turns) if entry.waits]
        count = waiting[AT_ONCE] if len(waiting) > AT_ONCE else len(turns)
        with contextlib.ExitStack() as stack:
            runners = {i: Waiting(turns[i], stack) for i in waiting[:AT_ONCE]}
            start, seconds = time.monotonic(), timeout()
            for runner in runners.values():
                runner.await_imports(seconds and max(0, start + seconds - time.monotonic()))
            if runners:
                report.progress(f"imports took {time.monotonic() - start:.0f} s")
            for i, entry in enumerate(turns[:count]):
                prepare()
                try:
                    if entry.waits:
                        output = runners[i].run(timeout())
                    else:
                        output = measure(entry.command, timeout=timeout()).output
                    entry.rates.append(rate_of(entry, output, checkpoint))
                except (RuntimeError, TimeoutError) as error:
                    report.progress(f"     no rate  {entry.contender} ({entry.setting}): {error}")
                    yield entry, error
                    continue
                for host in output.get("hosts", []):
                    entry.fallbacks.update(host["fallbacks"])
                report.progress(f"{entry.rates[-1]:6.2f} GB/s  {entry.contender} ({entry.setting})")
                yield entry, None
        turns = turns[count:]
