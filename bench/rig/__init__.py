"""Hosts on a network of their own, each with its own mount of one store. Needs root.

    with rig.started(folder, hosts=4, store_rate=60e6) as cluster:
        cluster.run(cluster.mpirun(4, ["weightlift", "load", f"{rig.MOUNT}/model"]))
        served = sum(read.size for read in cluster.store_reads())

Every start has empty caches. All processes, mounts and links end with the block, or with this
process, however that ends. Ask `missing()` first.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.rig import delay
from bench.rig.network import SWITCH, Network

MOUNT = "/run/store"
STORE = "store"
STORE_PORT = 2049
READ_LOG = "/run/reads.log"
# The queue holds all that can be asked for at once, so that the cap drops nothing.
BUCKET = "burst 512k limit 512m"
# The store's packets pass by the capped class.
LINK_CAP = """
tc qdisc add dev {device} root handle 1: htb default 2
tc class add dev {device} parent 1: classid 1:2 htb rate {bits:.0f}bit burst 256k cburst 256k \
    quantum 65536
tc filter add dev {device} parent 1: protocol ip u32 match ip {side} {store} flowid 1:0
"""


class Read(NamedTuple):
    host: str
    path: str  # Below the store's folder.
    offset: int
    size: int


class Rig(Network):
    def cap_link(self, host: str, rate: float) -> None:
        """In bytes a second, in each direction."""
        for machine, device, side in (host, "eth0", "dst"), (SWITCH, host, "src"):
            store = self.addresses[STORE]
            script = LINK_CAP.format(device=device, bits=8 * rate, side=side, store=store)
            self.run(["sh", "-ec", script], machine)

    def store_reads(self) -> list[Read]:
        """Every read that the store has served so far, by its own account."""
        names = {address: name for name, address in self.addresses.items()}
        lines = [line.split(" ", 3) for line in self.path(READ_LOG).read_text().splitlines()]
        return [Read(names[by], path, int(at), int(size)) for by, at, size, path in lines]


def missing() -> str | None:
    """What the rig needs and this machine lacks."""
    if os.geteuid() != 0:
        return "root"
    for program in "ip", "tc", "unshare", "nsenter":
        if not shutil.which(program):
            return f"`{program}`"
    if not os.path.exists("/dev/fuse"):
        return "/dev/fuse"
    if "FUSE_LIBRARY_PATH" not in os.environ:
        return "libfuse, which `./run bench` and `./run test` provide"
    trial = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "ip", "link", "add", "type"]
    if subprocess.run([*trial, "veth"], capture_output=True, check=False).returncode != 0:
        return "permission to make namespaces and veth links"
    return None


def program(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-I", str(Path(__file__).with_name(name)), *map(str, arguments)]


@contextlib.contextmanager
def started(
    folder: Path,
    hosts: int,
    store_rate: float | None = None,
    round_trip_ms: float = 0,
    link_rate: float | None = None,
) -> Iterator[Rig]:
    """Each of host0, host1... sees `folder` at MOUNT, read-only.

    `store_rate` caps all that the store sends, in bytes a second. `round_trip_ms` is added between
    any two hosts and to the store, and needs the programs in `delay.PROGRAMS`. `link_rate` caps
    what each host sends to the other hosts, and what it gets from them.
    """
    with Rig([f"host{index}" for index in range(hosts)], [STORE]) as rig:
        if round_trip_ms:
            delay.add(rig, round_trip_ms)
        if store_rate:
            cap = f"tc qdisc add dev eth0 root tbf rate {store_rate * 8:.0f}bit {BUCKET}"
            rig.run(cap.split(), STORE)
        for host in rig.hosts:
            if link_rate:
                rig.cap_link(host, link_rate)
        address = rig.addresses[STORE], STORE_PORT
        rig.start(program("store.py", *address, folder, READ_LOG), STORE).wait_for("serving")
        rig.path(MOUNT).mkdir()
        for mount in [rig.start(program("mount.py", *address, MOUNT), host) for host in rig.hosts]:
            mount.wait_for("mounted")
        yield rig
