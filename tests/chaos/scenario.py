"""What a seed stands for: a job, a checkpoint, faults, and the moment at which they strike."""

import random
from dataclasses import dataclass

from tests.chaos import faults, machines
from tests.chaos.faults import MPIRUN, ONE_SHOT
from tests.support.checkpoints import Tensor, split
from tests.support.oracle import FSDP, REPLICATE

# Seeds go through these in turn, for their first fault.
OPENINGS = [
    (kind, kind.modes[turn]) for turn in range(3) for kind in faults.KINDS if turn < len(kind.modes)
]
COLUMNS, GRID = "columns", "grid"
RULES = {
    COLUMNS: [split(".*", 1, "tp") | {"min_dims": 2}],
    GRID: [
        {
            "match": ".*",
            "min_dims": 2,
            "split": [{"dim": 0, "axes": ["dp"]}, {"dim": 1, "axes": ["tp"]}],
        }
    ],
}


@dataclass
class Scenario:
    seed: int
    mode: str
    hosts: int
    devices: int  # On each host.
    gpu: bool
    layout: str
    strategy: str
    staging: str
    tcp: bool  # Between peers, in place of shared memory.
    command: bool  # Whether a job keeps its weights resident for one.
    cold: bool
    files: int
    tensors: list[Tensor]
    # The faults strike `lag` seconds after a read of the host `anchor` is held: the one with which
    # it passes `share` of its bytes or, if that is None, of the first header.
    anchor: int
    share: float | None
    lag: float
    faults: list[faults.Fault]
    # Each host seems a machine of its own and only the holders have the files, so the rest relay.
    relays: bool = False

    @property
    def holders(self):
        """The hosts of which a read is held."""
        return {self.anchor, *(fault.host for fault in self.faults if fault.holds_read)}

    @property
    def mesh(self):
        if self.layout == GRID:
            return {"dp": self.hosts, "tp": self.devices}
        return {"tp" if self.layout == COLUMNS else self.layout: self.hosts * self.devices}

    @property
    def in_scan(self):
        return self.share is None

    def __str__(self):
        words = [self.mode, f"{self.hosts} hosts of {self.devices} {'GPU' if self.gpu else 'CPU'}"]
        words += [self.layout, self.strategy, f"staging {self.staging}"]
        words += [flag for flag in ("tcp", "command", "cold", "relays") if getattr(self, flag)]
        moment = "in the scan" if self.in_scan else f"{self.share:.0%} into host {self.anchor}"
        return f"{', '.join(words)}; {moment}: {' and '.join(map(str, self.faults))}"


def tensors_from(dice):
    """About 4 MiB, with dimensions that divide by little."""
    tensors = [Tensor("step", "I64", ()), Tensor("norm", "F32", (dice.randint(1, 999),))]
    for index in range(6):
        shape = dice.randint(300, 700), dice.randint(300, 700)
        tensors.append(Tensor(f"layer{index}", dice.choice(["U8", "BF16", "F32", "F32"]), shape))
    dice.shuffle(tensors)
    return tensors


def faults_from(dice, kind, mode, hosts):
    """In the order in which they strike. Two have different hosts."""
    kinds = [kind]
    if hosts > 1 and kind.combines and dice.random() < 0.45:
        kinds.append(dice.choice([k for k in faults.KINDS if mode in k.modes and k.combines]))
    if kinds == [faults.KillCoordinator] * 2 or set(kinds) == set(faults.OF_COORDINATOR):
        del kinds[1]
    drawn = []
    for each in sorted(kinds, key=lambda one: one.spares_host_0, reverse=True):
        taken = {fault.host for fault in drawn} | ({0} if each.spares_host_0 else set())
        if free := sorted(set(range(hosts)) - taken):
            drawn.append(each(dice.choice(free), dice))
    return sorted(drawn, key=lambda fault: fault.turn)


def scenario_of(seed):
    dice = random.Random(seed)
    kind, mode = OPENINGS[seed % len(OPENINGS)]
    hosts = dice.choice([2, 2, 3, 3, 4] if kind.needs_peers else [1, 2, 2, 2, 3, 3, 3, 4])
    scenario = Scenario(
        seed=seed,
        mode=mode,
        hosts=hosts,
        devices=dice.choice([1, 2]),
        gpu=dice.random() < 0.35,
        layout=dice.choice([REPLICATE, FSDP, COLUMNS, GRID]),
        strategy=dice.choice(["auto", "local", "exchange", "exchange"]),
        staging=dice.choice(["1M", "4M", "256M"]),
        tcp=mode != MPIRUN and dice.random() < 0.5,
        command=mode in (MPIRUN, ONE_SHOT) and dice.random() < 0.5,
        cold=dice.random() < 0.25,
        files=dice.randint(1, 3),
        tensors=tensors_from(dice),
        anchor=dice.randrange(hosts),
        share=None if dice.random() < 0.1 else dice.uniform(0, 0.7),
        lag=dice.choice([0, 0, 0.02, 0.4]),
        faults=faults_from(dice, kind, mode, hosts),
    )
    for fault in sorted(scenario.faults, key=lambda fault: fault.needs_data):
        fault.shape(scenario, dice)
    if scenario.in_scan:
        scenario.anchor = 0
    elif dice.random() < 0.25 and machines.are_available():
        scenario.relays, scenario.hosts, scenario.layout = True, 4, REPLICATE
        scenario.strategy, scenario.tcp = "exchange", mode != MPIRUN
    return scenario
