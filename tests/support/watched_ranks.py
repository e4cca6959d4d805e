"""One of two ranks on machines of a Network, which looks at all that passes its interface."""

import contextlib
import json
import os
import socket
import sys

import torch
import torch.distributed as dist

from weightlift.torch import load_into

PATTERN = b"these-are-weights"
COPIES = 4096
ETH_P_ALL, SO_RCVBUFFORCE = 3, 33


def watched_load(path):
    """What shows on the wire, or the error."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 26)
        tap.bind(("eth0", ETH_P_ALL))
        dist.barrier()
        state = {"w": torch.zeros(len(PATTERN) * COPIES, dtype=torch.uint8)}
        try:
            load_into(state, path, dist.group.WORLD, strategy="exchange")
        except ValueError as error:
            return str(error)
        assert state["w"].numpy().tobytes() == PATTERN * COPIES
        wire = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                wire += tap.recv(1 << 17, socket.MSG_DONTWAIT)
    assert len(wire) > len(PATTERN) * COPIES
    signs = {"weights": PATTERN, "control": path.encode(), "token": b"Bearer "}
    return [name for name, sign in signs.items() if sign in wire]


def main(path, rank, *settings):
    """Loads once for each setting, which lists WEIGHTLIFT_INSECURE by rank."""
    os.environ.update(MASTER_ADDR="host0", MASTER_PORT="29500", GLOO_SOCKET_IFNAME="eth0")
    dist.init_process_group("gloo", rank=int(rank), world_size=2)
    seen = []
    for setting in settings:
        os.environ["WEIGHTLIFT_INSECURE"] = setting.split(",")[int(rank)]
        seen.append(watched_load(path))
    dist.destroy_process_group()
    print("seen:", json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
