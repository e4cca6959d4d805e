"""A model: the real planner, scheduler and routers, on a cluster that is a table of rates."""

import os
import subprocess
import tempfile
from pathlib import Path

from bench import deepseek, report
from bench.process import measure
from bench.settings import ROOT, Settings

HOSTS, GPUS, CORES, EXPERTS = 128, 8, 64, 384
# In GB/s.
STORAGE, STORAGE_A_HOST, NETWORK, PCIE = 200, 12.5, 50, 25
SECONDS = 3


def transport_costs() -> list[float]:
    """The CPU-seconds that a GB takes its sender and its receiver under TLS, on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        meter = str(ROOT / "bazel-bin/transport/throughput")
        words = [str(Path(folder, "address")), "--transport", "tls", "--seconds", str(SECONDS)]
        with (
            subprocess.Popen([meter, "send", *words], stdout=subprocess.PIPE) as sender,
            subprocess.Popen([meter, "receive", *words]) as receiver,
        ):
            assert sender.stdout is not None
            gigabytes = float(sender.stdout.read().split()[0]) * SECONDS
            usages = [os.wait4(one.pid, 0)[2] for one in (sender, receiver)]
    return [(usage.ru_utime + usage.ru_stime) / gigabytes for usage in usages]


def run(settings: Settings) -> None:
    subprocess.run(["bazel", "build", "//bench/fleet:model"], cwd=ROOT, check=True)
    hosts, experts = (16, 16) if settings.small else (HOSTS, EXPERTS)
    model, costs = deepseek.generate(settings.folder, experts), transport_costs()
    rates = [STORAGE, STORAGE_A_HOST, NETWORK, PCIE, CORES, *costs]
    rows = []
    for replicas in 1, 8, hosts // 2:
        mesh = f"dp={replicas},ep={hosts // replicas},tp={GPUS}"
        words = [ROOT / "bazel-bin/bench/fleet/model", model, hosts, GPUS, mesh, *rates]
        seen = measure(list(map(str, words))).output
        busiest = sorted(seen["busy"].items(), key=lambda item: -item[1])
        busy = "; ".join(f"{name} {seconds:.1f}" for name, seconds in busiest)
        rows.append([f"`{mesh}`", f"{seen['seconds']:.1f}", busy])
    print(
        f"**A model.** {seen['bytes'] / 1e9:,.0f} GB onto {hosts} hosts of {GPUS} GPUs and {CORES} "
        f"cores. In GB/s: storage {STORAGE} in all and {STORAGE_A_HOST} a host, the network "
        f"{NETWORK} a host, PCIe {PCIE} a GPU. CPU-seconds a GB, as measured here: {costs[0]:.2f} "
        f"to send under TLS, {costs[1]:.2f} to receive, and {seen['checksum_seconds_a_gb']:.2f} "
        "for the checksum at each end.\n"
    )
    print(report.table(["mesh", "staging (s)", "seconds in use, of the busiest of each"], rows))
