"""Delays every machine's link in user space, since not every kernel has netem."""

from bench.rig.network import SWITCH, Network

# Each with its Debian package.
PROGRAMS = {"vde_switch": "vde-switch", "wirefilter": "vde-wirefilter", "ping": "iputils-ping"}

# machine - its own bridge - near tap - hub - wirefilter - far tap - the network's bridge
SPLICE = """
ip -batch - <<END
tuntap add {name}-near mode tap
tuntap add {name}-far mode tap
link add {name}-bridge up type bridge
link set {name} master {name}-bridge
link set {name}-near master {name}-bridge txqueuelen 10000 up
link set {name}-far master bridge0 txqueuelen 10000 up
END
vde_switch --daemon --hub --tap {name}-near --sock /run/{name}-hub
echo spliced
exec wirefilter -v /run/{name}-hub:tap://{name}-far -d {milliseconds}
"""


def add(network: Network, round_trip_ms: float) -> None:
    # A round trip crosses two links, twice each.
    scripts = [SPLICE.format(name=n, milliseconds=round_trip_ms / 4) for n in network.addresses]
    for wire in [network.start(["sh", "-ec", script], SWITCH) for script in scripts]:
        wire.wait_for("spliced")
    # An answer shows that the filters at both ends are running.
    for name in network.addresses:
        network.run(["ping", "-c", "1", "-i", "0.1", "-w", "30", name])
