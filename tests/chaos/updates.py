"""Seeded updates from a publisher of 2 ranks to 3 replicas of 2, with one fault each.

Every rank is a machine with a slow link, and the replicas relay to each other. A replica must end
with one whole version or a clear error, and only a fault of its own or the publisher's may fail it.
"""

import contextlib
import os
import random
import signal
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from bench import report, rig, update_rank
from bench.rig.ranks import Ranks
from bench.update_rank import own

FAULTS = ["kill", "short pause", "pause", "cut"]
VICTIMS = ["publisher", "relay", "subscriber"]
NEWEST, CLEAR_ERROR, WRONG = "newest version", "clear error", "wrong"
# The share of the values that each version changes.
SHARES = {1: 1, 2: 1, 3: 0.03, 4: 0.03}
LINK_RATE, PATIENCE = 8e6, 6


def publish_all():
    for version, share in SHARES.items():
        update_rank.train(version, share)
        own.publisher.publish(own.state)
        time.sleep(0.4)


def follow():
    """The error if there is one, the version that it claims, and whether it holds that."""
    error = None
    try:
        while own.subscriber.version != max(SHARES):
            own.subscriber.update(own.state, timeout=PATIENCE)
    except (ConnectionError, TimeoutError, RuntimeError) as caught:
        error = f"{type(caught).__name__}: {caught}"
    if (version := own.subscriber.version) is None:
        return error, None, not any(one.any() for one in own.pieces.values())
    return error, version, update_rank.holds(version, SHARES[version])


def strike(fault, network, ranks, rank):
    pid = ranks.processes[rank].pid
    if fault == "cut":
        network.run(["ip", "link", "set", ranks.machines[rank], "nomaster"], rig.SWITCH)
        return
    os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    if fault == "short pause":
        time.sleep(1)
        os.kill(pid, signal.SIGCONT)


def trial(rng, fault, victim):
    """The outcome of each replica."""
    hosts = [f"host{index}" for index in range(8)]
    with rig.Rig(hosts, [rig.STORE]) as network, contextlib.ExitStack() as stack:
        groups = [
            stack.enter_context(Ranks(network, hosts[i : i + 2], 4 * PATIENCE))
            for i in range(0, 8, 2)
        ]
        trainer, *replicas = groups
        for host in hosts:
            network.cap_link(host, LINK_RATE)
        for group in groups:
            group.run(update_rank.build, 12, 512, group is not trainer)
        address = trainer.run(update_rank.open_publisher)[0]
        for replica in replicas:
            replica.run(update_rank.subscribe, address)
        trainer.start(publish_all)
        for replica in replicas:  # So the first is the head of the chain.
            replica.start(follow)
            time.sleep(0.05)
        struck, rank = (
            {"publisher": trainer, "relay": replicas[0], "subscriber": replicas[2]}[victim],
            rng.randrange(2),
        )
        time.sleep(rng.uniform(0, 1.3))
        strike(fault, network, struck, rank)

        lasting = struck if fault != "short pause" else None
        if lasting is not trainer:
            trainer.results()
        outcomes = []
        for replica in replicas:
            silent = rank if replica is lasting and fault != "cut" else None
            ends = [replica.result_of(one) for one in range(2) if one != silent]
            for error, version, is_whole in ends:
                assert is_whole or "undefined" in error, ends
                assert error is None or lasting in (trainer, replica), ends
                assert error or version == max(SHARES), ends
            outcomes.append(CLEAR_ERROR if any(error for error, *_ in ends) else NEWEST)
        return outcomes


def run_seed(seed):
    fault, victim, began = FAULTS[seed % 4], VICTIMS[seed % 3], time.monotonic()
    try:
        outcomes = trial(random.Random(seed), fault, victim)
    except Exception:
        outcomes = [WRONG]
        report.progress(traceback.format_exc())
        print(f"Went wrong: ./run chaos --first {seed} --seeds 1 --only updates")
    report.progress(
        f"update {seed}: {fault} of a {victim}: {outcomes} after {time.monotonic() - began:.1f} s"
    )
    return f"{fault} of a {victim}", outcomes


def main(first, seeds, jobs):
    if lacking := rig.missing():
        print(f"Updates were not run: they need {lacking}.")
        return 0
    counts = {}
    with ThreadPoolExecutor(jobs) as pool:
        for kind, outcomes in pool.map(run_seed, range(first, first + seeds)):
            counts.setdefault(kind, Counter()).update(["runs", *outcomes])
    columns = ["runs", NEWEST, CLEAR_ERROR, WRONG]
    rows = [[kind, *(str(counts[kind][column]) for column in columns)] for kind in sorted(counts)]
    print(report.table(["fault", *columns], rows))
    return int(any(one[WRONG] for one in counts.values()))
