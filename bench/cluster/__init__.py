"""Loads on several hosts from one store of limited bandwidth. Needs root: see bench/rig."""

import argparse
import os
import shutil
import subprocess
from collections.abc import Callable

from bench import report, rig
from bench.cluster import auto, latency, links, relays, replica, sharing
from bench.cluster.contenders import PEERS, TRANSPORTS
from bench.cluster.models import LAYOUTS
from bench.cluster.options import Options
from bench.rig import delay
from bench.settings import Settings

PARTS: dict[str, Callable[[Options], None]] = {
    "sharing": sharing.run,
    "auto": auto.run,
    "replica": replica.run,
    "relays": relays.run,
    "links": links.run,
    "latency": latency.run,
}
# What parts need beyond the rig, each with its Debian package. conda-forge has none of them.
PROGRAMS = {"links": {"iperf3": "iperf3"}, "latency": {"iperf3": "iperf3", **delay.PROGRAMS}}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "cluster",
        "It needs root, /dev/fuse, ip and tc, and is skipped without them. It installs iperf3, "
        "ping and VDE with apt-get if they are missing. Lists default to all their choices.",
    )
    for flag, choices in (
        ("--parts", list(PARTS)),
        ("--layouts", list(LAYOUTS)),
        ("--transports", TRANSPORTS),
    ):
        group.add_argument(flag, nargs="+", choices=choices, default=choices)
    group.add_argument("--hosts", nargs="+", type=int, choices=[2, 4, 8], default=[2, 4, 8])
    group.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="may be empty")
    group.add_argument(
        "--store-rate", type=int, default=60, metavar="MB", help="a second, from 10 (default: 60)"
    )


def absent(programs: dict[str, str]) -> list[str]:
    """Tries to install the programs, and returns the packages of those still missing."""

    def packages() -> list[str]:
        return [package for name, package in programs.items() if not shutil.which(name)]

    if packages() and shutil.which("apt-get"):
        report.progress(f"installing {', '.join(packages())} with apt-get")
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        for words in ["update"], ["install", "--yes", "--no-install-recommends", *packages()]:
            subprocess.run(["apt-get", "-qq", *words], stdout=2, env=env, check=False)
    return packages()


def run(settings: Settings, flags: argparse.Namespace) -> None:
    if lacking := rig.missing():
        print(f"Skipped: this needs {lacking}.")
        return
    options = Options(
        settings, flags.hosts, flags.layouts, flags.transports, flags.peers, flags.store_rate * 1e6
    )
    for part in flags.parts:
        print(f"### {part}\n", flush=True)
        if packages := absent(PROGRAMS.get(part, {})):
            print(f"Skipped: this needs {', '.join(packages)}.")
        else:
            PARTS[part](options)
        print(flush=True)
