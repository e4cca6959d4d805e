"""`auto` against each of the two strategies, over stores and links of several speeds."""

import itertools
import statistics

from bench import report, rig
from bench.cluster import contenders, models
from bench.cluster.contenders import Outcome
from bench.cluster.models import Model
from bench.cluster.options import Options

TARGET, STORE_TARGET = 1.1, 1.02
STRATEGIES = ["local", "exchange", "auto"]
# In MB a second, of the store and of each host's link to the others. None is uncapped.
RATES = [(60, None), (60, 40), (250, None), (250, 40), (None, None), (None, 100), (None, 20)]


def load(
    options: Options, model: Model, hosts: int, rates: tuple[int | None, ...], strategy: str
) -> Outcome:
    store_rate, link_rate = (rate and rate * 1e6 for rate in rates)
    with rig.started(options.store, hosts, store_rate, link_rate=link_rate) as cluster:
        transport = options.transports[-1]
        return contenders.weightlift(cluster, transport, model, "replicate", "--strategy", strategy)


def run(options: Options) -> None:
    model, rounds = models.llama(options.store, options.settings.small), options.settings.rounds
    print(
        f"{model.size / 1e6:.0f} MB, replicated, over {options.transports[-1]}. The report's "
        f"seconds, and in brackets the machine's CPU-seconds for the whole command, with the store "
        f"and the digests. Medians of {rounds}.\n"
    )
    header = ["hosts", "store (MB/s)", "links (MB/s)", *STRATEGIES, "it ends as"]
    header += [f"store / size ({STORE_TARGET} in an exchange)", f"to the better ({TARGET})"]
    print(report.table(header, []), flush=True)
    for hosts, rates in itertools.product([n for n in options.hosts if n <= 4], RATES):
        runs: dict[str, list[Outcome]] = {strategy: [] for strategy in STRATEGIES}
        for strategy in STRATEGIES * rounds:
            runs[strategy].append(load(options, model, hosts, rates, strategy))
        *others, own = (statistics.median(run.seconds for run in each) for each in runs.values())
        report.print_row(
            [
                str(hosts),
                *(str(rate or "uncapped") for rate in rates),
                *map(contenders.with_cpu_seconds, runs.values()),
                ", ".join(sorted({run.report["strategy"] for run in runs["auto"]})),
                f"{max(run.store_bytes for run in runs['auto']) / model.size:.3f}",
                report.at_most(own / min(others), TARGET),
            ]
        )
