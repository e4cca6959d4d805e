"""How the processes of a group reach each other: at which address, and whether under TLS."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

VARIABLE = "WEIGHTLIFT_IFNAME"
INSECURE = "WEIGHTLIFT_INSECURE"
SIOCGIFADDR, SIOCGIFNETMASK = 0x8915, 0x891B


class View(TypedDict):
    """How one process is connected."""

    stack: str  # Equal for processes that have the same loopback.
    interfaces: dict[str, str]  # "ADDRESS/MASK" by name.
    insecure: bool  # Whether it opts out of TLS.


def survey() -> View:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    if (insecure := os.environ.get(INSECURE, "")) not in ("", "0", "1"):
        raise ValueError(f"{INSECURE} is {insecure!r}; set it to 1 to do without TLS, or unset it")
    return {
        "stack": f"{boot} {Path('/proc/self/ns/net').readlink()}",
        "interfaces": _interfaces(),
        "insecure": insecure == "1",
    }


def needs_tls(views: Sequence[View]) -> bool:
    """Whether the group spans machines, and has not opted out. The same on all ranks."""
    if len({view["stack"] for view in views}) == 1:
        return False
    insecure = [view["insecure"] for view in views]
    if any(insecure) and not all(insecure):
        raise ValueError(
            f"{INSECURE}=1 is set on rank {insecure.index(True)} but not on rank "
            f"{insecure.index(False)}; unset it everywhere to use TLS, or set it on all ranks"
        )
    return not any(insecure)


def choose(views: Sequence[View], rank: int, landmark: str | None) -> str:
    """This rank's IP. It sends nothing."""
    own = {name: ipaddress.ip_interface(text) for name, text in views[rank]["interfaces"].items()}
    if name := os.environ.get(VARIABLE):
        if name not in own:
            raise ValueError(
                f"{VARIABLE} is {name!r}, but the interfaces with an address are {', '.join(own)}"
            )
        return str(own[name].ip)
    others = [view for view in views if view["stack"] != views[rank]["stack"]]
    if not others:
        return "127.0.0.1"
    if landmark and (ip := _towards(landmark)):
        return ip
    # An address that others have too, such as that of a container bridge, leads to themselves.
    theirs = [ipaddress.ip_interface(text) for v in others for text in v["interfaces"].values()]
    taken = {interface.ip for interface in theirs}
    usable = [one for one in own.values() if not one.ip.is_loopback and one.ip not in taken]
    if not usable:
        raise OSError(f"found no address at which other ranks reach this one; set {VARIABLE}")
    return str(max(usable, key=lambda one: sum(other.ip in one.network for other in theirs)).ip)


def _towards(host: str) -> str | None:
    """The address from which this machine would reach `host`, unless that is loopback."""
    with contextlib.suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            ip = ipaddress.ip_address(probe.getsockname()[0])
        return None if ip.is_loopback else str(ip)
    return None


def _interfaces() -> dict[str, str]:
    """Each one's IPv4 address, or else a global IPv6 one."""
    found = {}
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address, _, prefix, scope, _, name = line.split()
            if int(scope, 16) == 0:
                found[name] = f"{ipaddress.IPv6Address(int(address, 16))}/{int(prefix, 16)}"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", os.fsencode(name))
            with contextlib.suppress(OSError):
                answers = [
                    fcntl.ioctl(probe, ask, request) for ask in (SIOCGIFADDR, SIOCGIFNETMASK)
                ]
                found[name] = "/".join(socket.inet_ntoa(answer[20:24]) for answer in answers)
    return found


def for_strangers(landmark: str | None) -> str:
    """The IP at which processes that are not known yet are likeliest to reach this one."""
    view = survey()
    if os.environ.get(VARIABLE):
        return choose([view], 0, None)
    if landmark and (ip := _towards(landmark)):
        return ip
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    by_default = [name for name, destination, *_ in routes if destination == "00000000"]
    own = {name: ipaddress.ip_interface(text).ip for name, text in view["interfaces"].items()}
    usable = (
        own[name] for name in [*by_default, *own] if name in own and not own[name].is_loopback
    )
    return str(next(usable, "127.0.0.1"))
