"""Workers of the service that are killed, paused or cut off in mid-load."""

import shutil
import signal

import pytest

from tests.support.api import fails, ready, state_of
from tests.support.attach import assert_exact, attach, refused
from tests.support.checkpoints import MIB, Tensor, write_folder
from tests.support.cluster import IN_LARGE_FILE
from tests.support.namespaces import unshared
from tests.support.oracle import FSDP, REPLICATE
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

EXCHANGE = {"strategy": "exchange"}


def assert_all_exact(workers, checkpoint, layout=REPLICATE):
    seen = [attach(worker, "m") for worker in workers]
    assert_exact(seen, checkpoint, layout, {layout: len(workers)})


def load_through(cluster, large_file, tamper, hosts=3):
    """Returns the report of a load on that many workers, of which the second is behind `tamper`."""
    workers = [
        cluster.add_worker("node0"),
        cluster.add_relayed_worker("node1", tamper),
        *(cluster.add_worker(f"node{i}") for i in range(2, hosts)),
    ]
    report = cluster.api.load("m", large_file, EXCHANGE, hosts=hosts).report
    assert_all_exact(workers, large_file)
    return report


def test_a_corrupt_message(cluster, large_file):
    contents, flipped = large_file.read_bytes(), []

    def flip_a_bit_of_the_weights(offset, data):
        if flipped or offset < MIB or len(data) < 64 or data[:64] not in contents:
            return data
        flipped.append(offset)
        return bytes([data[0] ^ 1]) + data[1:]

    report = load_through(cluster, large_file, flip_a_bit_of_the_weights)
    assert [host.corrupt_messages for host in report.hosts] == [0, 1, 0]


def test_links_that_are_cut_are_made_again(cluster, large_file):
    cuts = []

    def cut_twice(offset, data):
        return cuts.append(offset) if offset > 3 * MIB and len(cuts) < 2 else data

    report = load_through(cluster, large_file, cut_twice)
    assert len(cuts) == 2
    # What it has read, which may be more than its share, was for both others too.
    assert report.hosts[1].storage_bytes - report.hosts[1].sent_bytes / 2 < 4 * MIB


@pytest.mark.parametrize("senders", [[0], [0, 2]], ids=str)
def test_a_worker_that_is_cut_off_reads_for_itself(cluster, large_file, senders):
    passed = []

    def cut_for_good(offset, data):
        passed.append(len(data))
        return data if sum(passed) < 4 * MIB else None

    report = load_through(cluster, large_file, cut_for_good, hosts=len(senders) + 1)
    assert report.hosts[1].storage_bytes >= 44 * MIB
    # Once one sender has given up, the host may finish before another does.
    notes = [note for sender in senders for note in report.hosts[sender].fallbacks]
    assert any("sending to host 1 failed" in note for note in notes)


@pytest.fixture
def copied(tmp_path):
    """Six files, and a function for words that give a command a copy of its own in their place."""
    tensors = [Tensor(f"layer{i}", "F16", (1024, 2048)) for i in range(6)]
    folder = write_folder(tmp_path / "model", tensors, files=6)

    def own_copy():
        copy = shutil.copytree(folder, tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        script = f'mount --bind {copy} {folder} && exec "$@"'
        return [*unshared("--mount"), "sh", "-c", script, "sh"]

    return folder, own_copy


def test_a_worker_that_is_cut_off_reads_its_own_copy(cluster, copied):
    folder, own_copy = copied
    workers = [
        cluster.add_relayed_worker(f"node{i}", lambda offset, data: None, under=own_copy())
        for i in range(3)
    ]
    report = cluster.api.load("m", folder, EXCHANGE, hosts=3).report
    assert_all_exact(workers, folder)
    assert all(host.storage_bytes >= report.checkpoint_bytes for host in report.hosts)


def test_the_scanner_is_replaced_by_a_worker_with_another_copy(cluster, copied, gate):
    folder, own_copy = copied
    workers = [cluster.add_worker("node0", under=own_copy() + gate.everywhere())]
    workers += [cluster.add_worker(f"node{i}", under=own_copy()) for i in (1, 2)]
    stream = cluster.api.start("m", folder, EXCHANGE, hosts=3)
    read = gate.wait()
    while cluster.api.states()["m", 1] == "CHECKING":  # Its copy is being hashed.
        read.release()
        read = gate.wait()
    workers[0].kill()
    workers[0] = cluster.add_worker("node0", under=own_copy())
    ready(stream)
    assert_all_exact(workers, folder)


@pytest.fixture(params=["shared memory", "grpc"])
def held(request, cluster, gate):
    """Three workers, of which the second is held part way through `large_file`."""
    add = cluster.add_relayed_worker if request.param == "grpc" else cluster.add_worker
    return [add(f"node{i}", under=gate.at(IN_LARGE_FILE) if i == 1 else ()) for i in range(3)]


def wait_for_the_others(cluster, share=1):
    """Until they have all their bytes, which are this share of the checkpoint each."""

    def loaded(model):
        return model.done_bytes >= 2 * share * model.report.checkpoint_bytes > 0

    return eventually(lambda: cluster.api.get("m"), loaded)


def test_a_paused_worker_holds_up_nobody_and_catches_up(cluster, held, large_file, gate):
    stream = cluster.api.start("m", large_file, EXCHANGE, hosts=3)
    read = gate.wait()
    held[1].pause()
    gate.open()
    eventually(lambda: cluster.api.get("m"), lambda model: state_of(model) == "LOADING")
    wait_for_the_others(cluster)
    read.release()
    held[1].popen.send_signal(signal.SIGCONT)
    ready(stream)
    assert_all_exact(held, large_file)


def test_a_killed_worker_is_replaced_and_loads_just_its_own(cluster, held, large_file, gate):
    stream = cluster.api.start("m", large_file, EXCHANGE, hosts=3)
    gate.wait()
    held[1].kill()
    wait_for_the_others(cluster)
    assert state_of(cluster.api.get("m")) == "LOADING"
    refused("NOT_FOUND", held[0], "m")
    assert cluster.api.held_bytes() >= 2 * 48 * MIB

    held[1] = cluster.add_worker("node1")
    report = ready(stream).report
    assert_all_exact(held, large_file)
    assert report.hosts[0].storage_bytes + report.hosts[2].storage_bytes <= 48 * MIB


@pytest.fixture
def bereaved(cluster, large_file, gate):
    """The survivors of a load without an exchange whose second host has died, and its stream."""
    workers = [
        cluster.add_worker(f"node{i}", "--host-index", i, under=gate.at(8 * MIB) if i == 1 else ())
        for i in range(3)
    ]

    def start(**fields):
        stream = cluster.api.start("m", large_file, {"preset": FSDP}, hosts=3, **fields)
        gate.wait()
        workers[1].kill()
        return [workers[0], workers[2]], stream

    return start


@pytest.mark.parametrize("successor", ["node1", "spare"])
def test_a_replacement_has_the_same_id_or_host_index(cluster, bereaved, large_file, successor):
    (first, last), stream = bereaved()
    middle = cluster.add_worker(successor, "--host-index", 1)
    report = ready(stream).report
    assert_all_exact([first, middle, last], large_file, FSDP)
    assert [host.worker_id for host in report.hosts] == ["node0", successor, "node2"]
    assert [host.storage_bytes for host in report.hosts] == pytest.approx([16 * MIB] * 3, rel=0.01)


def test_a_cancel_ends_the_wait_for_a_replacement(cluster, bereaved):
    _, stream = bereaved()
    eventually(lambda: cluster.api.get("m").detail, lambda detail: "node1" in detail)
    cluster.api.cancel("m")
    with fails("CANCELLED"):
        list(stream)
    cluster.assert_all_freed()


def test_so_does_the_deadline(cluster, bereaved):
    (survivor, _), stream = bereaved(wait_seconds=1)
    with fails("DEADLINE_EXCEEDED", "node1"):
        list(stream)
    refused("NOT_FOUND", survivor, "m")
    cluster.assert_all_freed()


def test_a_cancelled_exchange_frees_everything(cluster, held, large_file, gate):
    stream = cluster.api.start("m", large_file, EXCHANGE, hosts=3)
    read = gate.wait()
    cluster.api.cancel("m")
    with fails("CANCELLED"):
        list(stream)
    read.release()
    cluster.assert_all_freed()
