"""What every step is told, and how it tells what it found."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parents[3]
PYTHON = [sys.executable, "-B", "-u", "-m"]
PASSED, FAILED, NOT_RUN, SKIPPED = "passed", "FAILED", "NOT RUN", "skipped"
# The exit status of a step, and of the whole kit, that could not do all of its work.
NOT_RUN_STATUS = 3


class NotRunError(Exception):
    """The machine lacks something that a step needs, or the time has run out."""


@dataclass(frozen=True)
class Context:
    step: str
    folder: Path  # For checkpoints. All steps share it, and it is removed at the end.
    results: Path
    rehearse: bool
    peers: bool
    rounds: int
    layers: int
    patience: float  # The seconds for which a step may print nothing.
    deadline: float  # Of a timing step's share of the time, by time.monotonic().

    def to_json(self) -> str:
        return json.dumps(vars(self), default=str)

    @staticmethod
    def from_json(text: str) -> "Context":
        fields = json.loads(text)
        return Context(**fields | {name: Path(fields[name]) for name in ("folder", "results")})

    def saved(self) -> list[dict[str, Any]]:
        return read_results(self.results)

    def uuids(self) -> list[str]:
        """Of the GPUs, as the first step found them."""
        return [entry["uuid"] for entry in self.saved() if "uuid" in entry]

    def gpus(self) -> int:
        return len(self.uuids())

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def save(self, **fields: object) -> None:
        with (self.results / "results.jsonl").open("a") as file:
            print(json.dumps({"step": self.step, "rehearsal": self.rehearse, **fields}), file=file)

    def announce(self, text: str, **fields: object) -> None:
        """Prints and saves a finding, which the summary repeats."""
        self.save(finding=text, **fields)
        print(text)


def read_results(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
