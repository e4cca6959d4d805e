"""Markdown for the results, and a description of the machine that gave them."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(map(row, [header, ["---"] * len(header), *rows]))


def print_row(cells: Sequence[str]) -> None:
    print(row(cells), flush=True)


def spread(values: Sequence[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def at_most(value: float, target: float) -> str:
    return f"{value:.3f} ({verdict(value <= target)})"


def at_least(value: float, target: float) -> str:
    return f"{value:.2f} ({verdict(value >= target)})"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def busy_seconds() -> float:
    """The CPU time that this whole machine has used so far."""
    user, nice, system, _, _, irq, soft_irq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + soft_irq) / os.sysconf("SC_CLK_TCK")


def find(pattern: str, path: str) -> str:
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return match[1] if match else "unknown"


def file_system(folder: Path) -> str:
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    holding = [mount for mount in reversed(mounts) if folder.is_relative_to(mount[1])]
    device, _, kind, *_ = max(holding, key=lambda mount: len(mount[1]))
    return f"{kind} on {device}"


def machine(folder: Path) -> str:
    processor = find(r"model name\s*: (.*)", "/proc/cpuinfo")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    huge_pages = find(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled")
    return (
        f"{cores()} cores of {processor}, {memory / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"{file_system(folder)}, transparent huge pages `{huge_pages}`. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}."
    )
