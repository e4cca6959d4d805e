"""Starts a second replica of a resident model on other workers, and watches the store."""

import functools
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path

from bench import report
from bench.cluster import contenders, models
from bench.cluster.options import Options
from bench.rig import Read

HOSTS = 4  # Of each replica.
CASES = [("tp", "tp"), ("fsdp", "tp")]


@functools.cache
def header_bytes(path: Path) -> int:
    if path.suffix != ".safetensors":
        return path.stat().st_size
    with path.open("rb") as file:
        return 8 + int(struct.unpack("<Q", file.read(8))[0])


def split(store: Path, reads: Sequence[Read]) -> tuple[int, int, int]:
    """Bytes of headers and the index, of the rest of a header's last page, and of all else."""

    def below(read: Read, end: int) -> int:
        return max(0, min(read.size, end - read.offset))

    ends = [(read, header_bytes(store / read.path)) for read in reads]
    headers = sum(below(read, end) for read, end in ends)
    pages = sum(below(read, end + -end % mmap.PAGESIZE) for read, end in ends)
    return headers, pages - headers, sum(read.size for read in reads) - pages


def run(options: Options) -> None:
    model = models.llama(options.store, options.settings.small)
    print(
        f"{model.size / 1e6:.0f} MB is resident on {HOSTS} workers, and is then loaded under "
        f"another name on {HOSTS} others. The kernel reads whole pages, so the tensor bytes that "
        "share a page with a header are listed apart.\n"
    )
    header = ["resident", "new", "first load (s)", "new load (s)", "header and index bytes"]
    header += ["rest of their pages", "tensor bytes (0)"]
    print(report.table(header, []), flush=True)
    for layouts in CASES:
        with options.fresh_rig(2 * HOSTS) as rig:
            flags = contenders.start_service(rig)
            loads: list[contenders.Outcome] = []
            for layout, hosts in zip(layouts, (rig.hosts[:HOSTS], rig.hosts[HOSTS:]), strict=True):
                target = ["--name", f"replica{len(loads)}", "--workers", ",".join(hosts)]
                command = contenders.load_command(model, layout, *flags, *target)
                loads.append(contenders.observe(rig, command, model, layout, hosts))
        headers, rest, tensors = split(options.store, loads[1].reads)
        cells = [*layouts, *(f"{load.seconds:.2f}" for load in loads), f"{headers:,}", f"{rest:,}"]
        report.print_row([*cells, f"{tensors:,} ({report.verdict(tensors == 0)})"])
