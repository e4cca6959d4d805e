"""A race that ends at a deadline, with the runs that matter most made first."""

import contextlib
import itertools
import time
from collections.abc import Iterator

from bench import report
from bench.race import Race, best_settings
from bench.race.field import COMMAND, COPIES, PEERS, PYTHON, READS, Entry
from bench.race.turns import take_turns

OURS, LIMITS = (COMMAND, PYTHON), (COPIES, READS)
# Before anything is measured, these are expected to be the fastest peers.
FAVOURITES = ("InstantTensor", "Run:ai Model Streamer", "fastsafetensors")


class TimedRace(Race):
    """Every run counts, since there may be no time for another."""

    failures: tuple[str, ...] = ()  # Of our own runs and the limit's.

    def rounds(self, count: int) -> Iterator[list[Entry]]:
        """The turns of each round, chosen once the one before is over.

        The first has every setting: ours, the limit's and the favourites' come before the other
        peers', which can take long. Later rounds have the best settings, shuffled.
        """
        leaders = [COMMAND, *LIMITS, PYTHON, *FAVOURITES]
        first = self.breadth_first(leaders)
        others = self.breadth_first([name for name in PEERS if name not in leaders])
        # So that ours and the limit have several runs even if this round is the only one.
        again = self.breadth_first([COMMAND, COPIES, PYTHON]) if count > 1 and others else []
        yield first + again + others
        for _ in range(1, count):
            turns = best_settings(self.entries)
            self.shuffler.shuffle(turns)
            yield turns

    def breadth_first(self, contenders: list[str]) -> list[Entry]:
        """The first setting of each, then the second of each, and so on."""
        settings = [[e for e in self.entries if e.contender == name] for name in contenders]
        return [entry for row in itertools.zip_longest(*settings) for entry in row if entry]

    def run_until(self, deadline: float, rounds: int, patience: float) -> Iterator[Entry]:
        """Yields an entry whenever it gains a rate. At the end only the best settings are left.

        `deadline` is by time.monotonic(). A run that takes over `patience` seconds has failed.
        """

        def timeout() -> float:
            return max(0, min(patience, deadline - time.monotonic()))

        for number, turns in enumerate(self.rounds(rounds)):
            if timeout() == 0:
                break
            report.progress(f"{self.state}: round {number + 1} of at most {rounds}")
            results = take_turns(turns, self.checkpoint, self.prepare, timeout)
            with contextlib.closing(results):
                for entry, error in results:
                    if error is None:
                        yield entry
                    elif not isinstance(error, TimeoutError) or timeout() > 0:
                        self.leave_out(entry, str(error))
                        if entry.contender in (*OURS, *LIMITS):
                            self.failures += (f"{entry.contender}: {error}",)
                    if timeout() == 0:
                        break
        if untried := [f"{e.contender} ({e.setting})" for e in self.entries if not e.rates]:
            self.notes.add(f"had no turn, or no time to finish it: {'; '.join(untried)}")
        self.entries = best_settings(self.entries)
        self.note_fallbacks()

    def has_ratios(self) -> bool:
        """Whether the command and the limit both have a rate."""
        measured = {entry.contender for entry in self.entries if entry.rates}
        return COMMAND in measured and not measured.isdisjoint(LIMITS)
