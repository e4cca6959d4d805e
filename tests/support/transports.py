"""What the scenarios of the transports share."""

from tests.support.command import BUILT

SUITE = BUILT / "transport/testing/transport_suite"
OVER_TCP = ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
