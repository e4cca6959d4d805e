"""One worker holds a model, and many others load it over links of limited speed."""

from bench import report, rig
from bench.cluster import contenders, models
from bench.cluster.contenders import Outcome
from bench.cluster.models import Model
from bench.cluster.options import Options

LINK_RATE, BYTES_TARGET, TIME_TARGET = 40e6, 1.25, 1.5


def spread(options: Options, model: Model, takers: int) -> Outcome:
    with rig.started(options.store, 1 + takers, link_rate=LINK_RATE) as cluster:
        flags = contenders.start_service(cluster)
        for name, hosts in ("first", cluster.hosts[:1]), ("second", cluster.hosts[1:]):
            target = ["--name", name, "--workers", ",".join(hosts)]
            command = contenders.load_command(model, "replicate", *flags, *target)
            outcome = contenders.observe(cluster, command, model, "replicate", hosts)
    return outcome


def run(options: Options) -> None:
    model = models.llama(options.store, options.settings.small)
    print(
        f"{model.size / 1e6:.0f} MB, replicated. Each link is capped at {LINK_RATE / 1e6:.0f} MB/s "
        "in each direction. The report's seconds, and in brackets the machine's CPU-seconds for "
        "the whole command, with the digests. Bytes are by the links' counters. One run each.\n"
    )
    header = ["takers", "seconds", f"to one taker's ({TIME_TARGET})"]
    print(report.table([*header, f"busiest host's bytes / size ({BYTES_TARGET})"], []), flush=True)
    one_copy = 0.0
    for takers in 1, 7, 15:
        outcome = spread(options, model, takers)
        one_copy = one_copy or outcome.seconds
        report.print_row(
            [
                str(takers),
                contenders.with_cpu_seconds([outcome]),
                report.at_most(outcome.seconds / one_copy, TIME_TARGET),
                report.at_most(outcome.most_sent_bytes / model.size, BYTES_TARGET),
            ]
        )
