"""Runs one seed, and judges how it ends."""

import contextlib
import re
import time
import traceback
from dataclasses import dataclass

from tests.chaos import leaks
from tests.chaos.faults import MPIRUN, ONE_SHOT
from tests.chaos.launches import LAUNCHES
from tests.chaos.scenario import scenario_of
from tests.support.cluster import Cluster
from tests.support.oracle import reported_shards
from tests.support.waiting import eventually

EXACT, CLEAR_ERROR, WRONG = "exact", "clear error", "wrong"


@dataclass
class Outcome:
    seed: int
    scenario: str
    fired: list[tuple[str, bool]]  # Each fault's name, and whether it struck in mid-load.
    verdict: str
    detail: str  # The error, or what is wrong and the logs.
    seconds: float
    relayed: bool  # Whether it ended exact, and a host without the files had passed bytes on.

    def __str__(self):
        missed = "".join(f" [missed: {name}]" for name, did in self.fired if not did)
        head = f"seed {self.seed}: {self.verdict} after {self.seconds:.1f} s: {self.scenario}"
        return head + missed + (f"\n    {self.detail}" if self.detail else "")


def hold_reads(launch):
    """Starts the load, and returns once it cannot finish by itself."""
    scenario = launch.scenario
    holders = scenario.holders
    readers = len(holders) if scenario.relays else scenario.hosts
    own_bytes = sum(tensor.size for tensor in scenario.tensors) / readers
    for host in holders:
        launch.disks[host].hold_at(None if scenario.in_scan else scenario.share * own_bytes)
    launch.start()
    eventually(lambda: all(launch.disks[h].held for h in holders) or not launch.is_loading())
    assert launch.is_loading(), "the load ended before its faults"
    time.sleep(scenario.lag)
    launch.note_shared_memory()


def play(launch):
    """Returns the results of the load's commands."""
    hold_reads(launch)
    faults = launch.scenario.faults
    for fault in faults:
        with contextlib.suppress(ProcessLookupError):  # The first may have ended the job.
            if launch.is_loading():
                fault.strike(launch)
                fault.struck = True
    began = time.monotonic()
    for disk in launch.disks:
        disk.release()
    struck = [fault for fault in faults if fault.struck]
    for fault in sorted((f for f in struck if f.seconds), key=lambda fault: fault.seconds):
        time.sleep(max(0, began + fault.seconds - time.monotonic()))
        fault.heal(launch)
    launch.await_end()
    for fault in reversed(struck):
        if not fault.seconds:
            fault.heal(launch)
    return launch.results()


def judge(launch, results):
    """Returns the error of a load that failed."""
    statuses = {result.status for result in results.values()}
    if statuses == {0} and (launch.scenario.mode != ONE_SHOT or len(results) == len(launch.hosts)):
        report = next(iter(results.values())).report()
        assert reported_shards(report) == launch.expected, "wrong bytes"
        launch.relayed = any(
            launch.lacks_files(index) and int(host["sent_bytes"])
            for index, host in enumerate(report["hosts"])
        )
        return None
    assert 0 not in statuses, "only some hosts have failed"
    if launch.scenario.mode != MPIRUN:  # That passes on the signal of a rank that was killed.
        assert statuses <= {1, 2}, "a command has crashed"
    faults = [fault for fault in launch.scenario.faults if fault.struck]
    causes = [cause for fault in faults for cause in fault.causes(launch)]
    assert causes, "the load should have ridden this out"
    errors = []
    for host, result in results.items():
        assert "shards" not in result.stdout, "a failed load has printed a report"
        said = result.messages("error")
        if launch.scenario.mode == MPIRUN and not said:  # It speaks for a rank that was killed.
            said = [" ".join((result.stdout + result.stderr).split())]
        assert said, "no error"
        # A victim may be too late to hear the cause.
        late = ["cannot reach host 0"] if host and host in {fault.host for fault in faults} else []
        assert re.search("|".join(causes + late), said[0], re.I), f"not the cause: {said[0]}"
        errors.append(said[0])
    return errors[0] if errors else "no host was left"


def run_seed(v1, seed):
    """For a process that has no other children, and has called leaks.adopt_orphans."""
    scenario, began = scenario_of(seed), time.monotonic()
    cluster = Cluster(v1)
    launch = LAUNCHES[scenario.mode](scenario, cluster)
    try:
        error = judge(launch, play(launch))
        launch.check_aftermath(succeeded=error is None)
        eventually(leaks.living_children, lambda children: not children)
        verdict, detail = CLEAR_ERROR if error else EXACT, error or ""
    except Exception:
        verdict, detail = WRONG, "\n".join([traceback.format_exc(-2), *map(str, launch.logs())])
    fired = [(fault.name, fault.has_fired(launch)) for fault in scenario.faults]
    try:
        cluster.close()
    except AssertionError as crash:
        verdict, detail = WRONG, f"{crash}\n{detail}"
    leaks.kill_children()
    seconds = time.monotonic() - began
    return Outcome(seed, str(scenario), fired, verdict, detail, seconds, launch.relayed)
