"""Updates from 4 FSDP2 ranks to replicas at tp 2, each rank a machine with a capped link."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench import report, rig, update_rank
from bench.rig.ranks import Ranks
from bench.settings import Settings

# Low, since one machine's cores do the work of twenty.
LINK_RATE = 12.5e6
TRAINERS, REPLICAS, TP, SPARSE = 4, 8, 2, 0.03
Call = Callable[..., Any]


def span(*timed: Sequence[tuple[float, float]]) -> float:
    """From the first group's start to the last rank's end."""
    return max(end for one in timed for _, end in one) - min(start for start, _ in timed[0])


class Race:
    def __init__(
        self, network: rig.Rig, stack: contextlib.ExitStack, replicas: int, tensors: int, width: int
    ) -> None:
        self.network, self.step, hosts = network, 0, network.hosts
        self.trainer = stack.enter_context(Ranks(network, hosts[:TRAINERS]))
        self.replicas = [
            stack.enter_context(Ranks(network, hosts[TRAINERS + TP * i :][:TP]))
            for i in range(replicas)
        ]
        self.rank_bytes = tensors * width * width * 2 / TP
        self.trainer.run(update_rank.build, tensors, width, False)
        address = self.trainer.run(update_rank.open_publisher)[0]
        for replica in self.replicas:
            replica.run(update_rank.build, tensors, width, True)
            replica.run(update_rank.subscribe, address)

    def measure(
        self,
        replicas: int,
        share: float,
        send: Call = update_rank.publish,
        take: Call = update_rank.update,
    ) -> tuple[float, float, float]:
        """Seconds, the machine's CPU-seconds, and a rank's received bytes over its own."""
        self.train(share)
        before, cpu = self.network.received_bytes(), report.busy_seconds()
        taking = [replica.start(take, self.step) for replica in self.replicas[:replicas]]
        seconds = span(self.trainer.run(send), *(replica.results() for replica in taking))
        cpu, after = report.busy_seconds() - cpu, self.network.received_bytes()
        self.check(taking, share)
        hosts = [host for replica in taking for host in replica.machines]
        return seconds, cpu, max(after[host] - before[host] for host in hosts) / self.rank_bytes

    def train(self, share: float) -> None:
        self.step += 1
        self.trainer.run(update_rank.train, self.step, share)

    def check(self, replicas: Sequence[Ranks], share: float) -> None:
        if not all(all(one.run(update_rank.holds, self.step, share)) for one in replicas):
            raise RuntimeError("a replica has wrong weights")


def on_capped_links(settings: Settings, folder: Path) -> None:
    hosts, width = TRAINERS + REPLICAS * TP, 128 if settings.small else 1024
    with (
        rig.started(folder, hosts, LINK_RATE, link_rate=LINK_RATE) as network,
        contextlib.ExitStack() as stack,
    ):
        race = Race(network, stack, REPLICAS, 48, width)
        race.measure(REPLICAS, 1)
        runs = {"update": [race.measure(1, 1) for _ in range(settings.rounds)]}
        race.measure(REPLICAS, 1)
        runs[f"update, {REPLICAS} replicas"] = [
            race.measure(REPLICAS, 1) for _ in range(settings.rounds)
        ]
        race.measure(1, SPARSE)
        runs[f"update, {SPARSE:.0%} changed"] = [
            race.measure(1, SPARSE) for _ in range(settings.rounds)
        ]

        first = race.replicas[0].start(update_rank.join_all, f"{folder}/store", 1, 1 + TP)
        race.trainer.run(update_rank.join_all, f"{folder}/store", 0, 1 + TP)
        first.results()
        runs["gather and gloo broadcast"] = [
            race.measure(1, 1, update_rank.gather_and_broadcast, update_rank.take_broadcast)
        ]
        race.train(1)
        cpu = report.busy_seconds()
        saved = race.trainer.run(update_rank.save, f"{folder}/saved")
        seconds = span(saved, first.run(update_rank.load, f"{rig.MOUNT}/saved"))
        runs["save and load_into"] = [(seconds, report.busy_seconds() - cpu, 0)]
        race.check([first], 1)

    print(
        f"{TP * race.rank_bytes / 1e6:.0f} MB of BF16, with TLS. Each link, and the store's for "
        f"reading, is capped at {LINK_RATE / 1e6:g} MB/s. From the start of publishing to the "
        "end of the last commit, for one replica unless it says otherwise. "
        f"Medians of {settings.rounds}, and one run of each peer.\n"
    )
    medians = {
        way: [statistics.median(column) for column in zip(*own, strict=True)]
        for way, own in runs.items()
    }
    rows = [
        [way, f"{one[0]:.2f}", f"{one[1]:.2f}", f"{one[2]:.3f}" if one[2] else ""]
        for way, one in medians.items()
    ]
    print(
        report.table(["way", "seconds", "CPU-seconds", "received / a rank's bytes"], rows),
        end="\n\n",
    )
    one, many, sparse, *_ = medians.values()
    ratios = [
        [
            "to a rank's bytes over its link",
            "1.15",
            report.at_most(one[0] * LINK_RATE / race.rank_bytes, 1.15),
        ],
        [f"{REPLICAS} replicas to one", "1.5", report.at_most(many[0] / one[0], 1.5)],
        [f"bytes with {SPARSE:.0%} changed", "0.15", report.at_most(sparse[2], 0.15)],
    ]
    print(report.table(["ratio", "target", "measured"], ratios), end="\n\n")


def pause(settings: Settings) -> None:
    hosts = [f"host{index}" for index in range(TRAINERS + TP)]
    with rig.Rig(hosts) as network, contextlib.ExitStack() as stack:
        race = Race(network, stack, 1, 120, 128 if settings.small else 2048)
        [replica] = race.replicas
        runs = []
        for _ in range(2 + 3 * settings.rounds):
            race.train(1)
            published = span(race.trainer.run(update_rank.publish))
            replica.run(update_rank.stage)
            committed = span(replica.run(update_rank.commit))
            race.check([replica], 1)
            runs.append((published, committed, span(replica.run(update_rank.copy))))
    published, committed, copied = map(statistics.median, zip(*runs[2:], strict=True))
    print(
        f"With {TP * race.rank_bytes / 1e6:.0f} MB, `publish` takes {published:.3f} s, `commit` "
        f"{committed:.3f} s, and `copy_` of the same slices {copied:.3f} s, as medians of "
        f"{len(runs) - 2}. The pause to that copy, of 1.25: "
        f"{report.at_most(committed / copied, 1.25)}."
    )


def run(settings: Settings) -> None:
    if lacking := rig.missing():
        print(f"Not run: it needs {lacking}.")
        return
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        on_capped_links(settings, Path(folder))
    pause(settings)
