"""The kinds of fault: how each strikes, how it ends, and what an error for it has to say."""

import contextlib
import errno
import os
import re
import resource
import signal

from tests.chaos.leaks import status_of
from tests.support.checkpoints import KIB, MIB, files_of
from tests.support.oracle import REPLICATE

SERVICE, MPIRUN, ONE_SHOT = "service", "mpirun", "one-shot"
OUT_OF_MEMORY = r"out of (host )?memory|cannot allocate|cannot start (a|another) thread"


class Fault:
    modes = (SERVICE, MPIRUN, ONE_SHOT)
    # How many seconds it may last. None is for as long as the load.
    durations = (None,)
    turn = 1  # Those that end a load at once strike last.
    combines = True
    needs_data = needs_peers = spares_host_0 = holds_read = False

    def __init__(self, host, dice):
        self.host = host
        self.seconds = dice.choice(self.durations)
        self.chance = dice.random()
        self.struck = False

    def __str__(self):
        where = "" if type(self) in OF_COORDINATOR else f" at host {self.host}"
        return self.name + where + (f" for {self.seconds} s" if self.seconds else "")

    def shape(self, scenario, dice):
        """Changes what would leave it nothing to strike."""
        if self.needs_data and scenario.in_scan:
            scenario.share = dice.uniform(0, 0.7)

    def strike(self, launch):
        raise NotImplementedError

    def heal(self, launch):
        pass

    def has_fired(self, launch):
        return self.struck

    def causes(self, launch):
        """Patterns, of which an error must match one. None if the load has to ride it out."""
        return []


def at(launch, host):
    """How an error of this host begins. A single rank goes unnamed."""
    alone = (launch.scenario.mode, launch.scenario.hosts) == (MPIRUN, 1)
    return "" if alone else rf"{launch.label(host)}\b.*"


def lost(launch, host):
    """How the others say that this host is gone."""
    label = launch.label(host)
    if launch.scenario.mode == MPIRUN:
        return [rf"process {label} with PID"]
    causes = [rf"{label} .*(restarted|connection was lost) during the load"]
    if launch.scenario.mode == ONE_SHOT:
        causes += ["cannot reach host 0" if host == 0 else rf"still missing .*host-{host}"]
    return causes


class Kill(Fault):
    """A temporary one ends with a replacement."""

    name = "kill"
    durations = (0.01, 0.2, 1, None)
    turn = 2

    def shape(self, scenario, dice):
        if scenario.mode == MPIRUN:
            self.seconds = None

    def strike(self, launch):
        launch.kill(self.host)

    def heal(self, launch):
        if self.seconds:
            launch.start_host(self.host)

    def causes(self, launch):
        scenario = launch.scenario
        none_left = sum(isinstance(fault, Kill) for fault in scenario.faults) == scenario.hosts
        fragile = scenario.mode == SERVICE and (scenario.in_scan or none_left)
        return lost(launch, self.host) if self.seconds is None or fragile else []


class KillCoordinator(Fault):
    name = "kill of the coordinator"
    modes = (SERVICE,)
    durations = (0.01, 0.5)

    def strike(self, launch):
        launch.cluster.coordinator.kill()

    def heal(self, launch):
        launch.start_coordinator()


class Pause(Fault):
    name = "pause"
    durations = (0.1, 1, 3.5, None)  # An exchange goes on without a host after 3 s.

    def shape(self, scenario, dice):
        if scenario.hosts == 1 and scenario.mode != SERVICE:  # Nobody else would notice.
            self.seconds = self.seconds or 1

    def pid(self, launch):
        return launch.pid(self.host)

    def strike(self, launch):
        self.paused = self.pid(launch)
        os.kill(self.paused, signal.SIGSTOP)

    def heal(self, launch):
        with contextlib.suppress(ProcessLookupError):  # mpirun may have ended it.
            os.kill(self.paused, signal.SIGCONT)

    def causes(self, launch):
        stalled = rf"{launch.label(self.host)}\b.* has stalled"
        return [] if self.seconds else [stalled, *lost(launch, self.host)]


class PauseCoordinator(Pause):
    name = "pause of the coordinator"
    modes = (SERVICE,)
    durations = (0.1, 1, 3.5)

    def pid(self, launch):
        return launch.cluster.coordinator.pid


class Cut(Fault):
    """The link refuses all traffic or, if it is silent, takes it and passes nothing on."""

    modes = (SERVICE, ONE_SHOT)
    needs_peers = True

    def __str__(self):
        return "silent " * self.is_silent + super().__str__()

    @property
    def is_silent(self):
        return self.seconds is not None and self.chance < 0.4

    def strike(self, launch):
        self.link(launch).sever(self.is_silent)

    def heal(self, launch):
        self.link(launch).mend()

    def has_fired(self, launch):
        return self.struck and self.link(launch).was_in_use


class CutControl(Cut):
    name = "cut link to the coordinator"
    durations = (0.3, 1, 3.5, None)
    spares_host_0 = True  # That of a job dials itself.

    def link(self, launch):
        return launch.control_links[self.host]

    def causes(self, launch):
        stalled = rf"{launch.label(self.host)}\b.* has stalled"
        return [] if self.seconds else [stalled, *lost(launch, self.host)]


class CutPeers(Cut):
    name = "cut link between peers"
    durations = (0.5, 1, 4.5, None)  # A sender gives up at once on a failure that took 4 s.
    needs_data = True
    turn = 0

    def shape(self, scenario, dice):
        super().shape(scenario, dice)
        scenario.strategy, scenario.tcp, scenario.lag = "exchange", True, 0
        scenario.layout = dice.choice([REPLICATE, "columns"])

    def link(self, launch):
        return launch.peer_links[self.host]

    def causes(self, launch):
        is_stranded = launch.lacks_files(self.host) and self.seconds is None
        return [rf"{launch.label(self.host)}\b.*its peers cannot reach it"] if is_stranded else []


class ReadError(Fault):
    name = "read error"
    turn = 3
    needs_data = holds_read = True

    @property
    def number(self):
        return errno.EIO if self.chance < 0.5 else errno.ESTALE

    def strike(self, launch):
        launch.disks[self.host].release(self.number)

    def causes(self, launch):
        text = os.strerror(self.number)
        return [rf"{at(launch, self.host)}cannot read .*\.safetensors at offset \d+: {text}"]


class Truncate(Fault):
    name = "truncated file"
    turn = 2

    def __str__(self):
        return f"{self.name} at {self.chance:.0%}"

    def strike(self, launch):
        files = files_of(launch.checkpoint)
        self.path = files[self.host % len(files)]
        self.contents = self.path.read_bytes()
        os.truncate(self.path, int(len(self.contents) * self.chance))

    def heal(self, launch):
        self.path.write_bytes(self.contents)

    def causes(self, launch):
        return [rf"{re.escape(self.path.name)}.*(truncated|changed|its size is)"]


class HostMemory(Fault):
    """From then on, the process gets little or no more address space."""

    name = "host memory exhausted"

    def __str__(self):
        return f"{super().__str__()} after {self.slack // KIB} KiB"

    def shape(self, scenario, dice):
        scenario.gpu = False
        if dice.random() < 0.6:
            scenario.share = None
        # A thread's stack takes 8 MiB.
        self.slack = int(self.chance**2 * 40 * MIB) if scenario.in_scan else 0

    def strike(self, launch):
        self.pid = launch.pid(self.host)
        limit = status_of(self.pid, "VmSize") + self.slack
        self.former = resource.prlimit(self.pid, resource.RLIMIT_AS)
        resource.prlimit(self.pid, resource.RLIMIT_AS, (limit, self.former[1]))
        launch.may_end(self.host)

    def heal(self, launch):
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(self.pid, resource.RLIMIT_AS, self.former)

    def causes(self, launch):
        # One that cannot even tell the others has to say why it ends.
        has_said = re.search(OUT_OF_MEMORY, launch.log(self.host), re.I)
        return [OUT_OF_MEMORY, *(lost(launch, self.host) if has_said else [])]


class GpuMemory(Fault):
    """The stand-in driver strikes, when the host allocates what the load was admitted with."""

    name = "GPU memory exhausted"
    combines = False

    def shape(self, scenario, dice):
        scenario.gpu, scenario.share = True, None
        self.failing_call = f"cuMemCreate:{dice.randint(1, scenario.devices)}:2"

    def strike(self, launch):
        pass

    def has_fired(self, launch):
        return any(driver.entries("injected") for driver in launch.drivers)

    def causes(self, launch):
        return [rf"{at(launch, self.host)}cuda:\d.*OUT_OF_MEMORY"]


OF_COORDINATOR = [KillCoordinator, PauseCoordinator]
KINDS = [Kill, Pause, CutControl, CutPeers, ReadError, Truncate, HostMemory, GpuMemory]
KINDS += OF_COORDINATOR
