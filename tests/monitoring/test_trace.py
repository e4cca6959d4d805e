"""--trace writes a timeline of all hosts that keeps the rules of Chrome's JSON trace format."""

import errno
import json
from collections import defaultdict
from itertools import pairwise

import pytest

from tests.support import checkpoints
from tests.support.command import load, load_command, started
from tests.support.namespaces import unshared


def read_trace(path):
    """{process: its spans, each with its "track"}, once the format's rules have been checked."""
    events = json.loads(path.read_text())["traceEvents"]
    processes, threads, rows = {}, {}, defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            assert all(type(event[key]) is int and event[key] >= 0 for key in ("ts", "dur"))
            rows[event["pid"], event["tid"]].append(event)
        elif (event["ph"], event["name"]) == ("M", "process_name"):
            assert event["pid"] not in processes
            processes[event["pid"]] = event["args"]["name"]
        else:
            assert (event["ph"], event["name"]) == ("M", "thread_name")
            assert event["tid"] not in threads
            threads[event["tid"]] = event["args"]["name"]
    assert not processes.keys() & threads.keys()
    spans = {name: [] for name in processes.values()}
    for (pid, tid), row in rows.items():
        # A viewer drops a span that begins within another of its thread and ends after it.
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(row))
        spans[processes[pid]] += [span | {"track": threads[tid]} for span in row]
    return spans


def named(spans, *names):
    return [span for span in spans if span["name"] in names]


def bytes_in(spans, *names):
    return sum(span["args"]["bytes"] for span in named(spans, *names))


def process(trace, prefix):
    (spans,) = (spans for name, spans in trace.items() if name.startswith(prefix))
    return spans


def assert_matches(trace, report):
    """Each host's spans have its report's bytes, and lie within the coordinator's staging."""
    assert len(trace) == 1 + len(report["hosts"]) + len(report["lenders"])
    (staging,) = named(trace["coordinator"], "staging")
    for number, host in enumerate(report["hosts"]):
        spans = process(trace, f"host {number}")
        assert bytes_in(spans, "read", "read resident") == int(host["storage_bytes"])
        assert bytes_in(spans, "send") == int(host["sent_bytes"])
        assert bytes_in(spans, "receive") == int(host["received_bytes"])
        assert bytes_in(spans, "copy") >= int(host["devices"][0]["weight_bytes"])
        for span in named(spans, "allocate", "read", "receive", "copy"):
            assert staging["ts"] <= span["ts"] <= staging["ts"] + staging["dur"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_a_load_by_one_process(large_file, path):
    report = load(large_file, "--trace", path).report()
    trace = read_trace(path)
    assert_matches(trace, report)
    phases = [span["name"] for span in trace["coordinator"]]
    assert phases[:2] + phases[-2:] == ["waiting", "scanning", "staging", "committing"]
    main = [span["name"] for span in trace["host 0"] if span["track"] == "main"]
    assert main == ["scan", "prepare", "allocate", "digest"]


def test_reads_in_flight_at_once_get_rows_of_their_own(large_file, path, nginx):
    report = load(nginx.serve(large_file), "--trace", path).report()
    trace = read_trace(path)
    assert_matches(trace, report)
    reads = named(trace["host 0"], "read")
    assert len({span["tid"] for span in reads}) > len({span["track"] for span in reads})
    assert named(trace["host 0"], "wait for storage")


def test_an_exchange_under_mpirun(large_file, path):
    report = load(large_file, "--trace", path, "--strategy", "exchange", ranks=3).report()
    trace = read_trace(path)
    assert_matches(trace, report)
    sends = named(process(trace, "host 1 (rank 1 on "), "send")
    assert {span["args"]["to_host"] for span in sends} == {0, 2}


def test_the_service_traces_lenders_too(cluster, large_file, path):
    cluster.add_workers(3)
    cluster.api.load("old", large_file, workers=["node0"])
    flags = ["--name", "new", "--workers", "node1,node2", "--trace", path, "--json"]
    report = cluster.cli("load", large_file, *flags).report()
    trace = read_trace(path)
    assert_matches(trace, report)
    assert bytes_in(process(trace, "lender"), "send") == int(report["lenders"][0]["sent_bytes"])


def test_a_host_whose_clock_is_a_day_ahead_is_aligned(cluster, large_file, path):
    ahead = unshared("--time", "--monotonic", "86400", "--fork", "--kill-child")
    cluster.add_worker("a")
    cluster.add_worker("b", under=ahead)
    report = cluster.cli("load", large_file, "--hosts", 2, "--trace", path, "--json").report()
    assert_matches(read_trace(path), report)


def test_a_load_of_very_many_blocks_has_a_bounded_trace(cluster, tmp_path):
    file = tmp_path / "model.safetensors"
    checkpoints.write_file(file, [checkpoints.Tensor("w", "U8", (96 * checkpoints.MIB,))])
    checkpoints.make_cached(file)
    cluster.add_workers(1)
    events = cluster.api.start("m", file, {"trace": True, "staging_bytes": 4096}, hosts=1)
    _, host = (event.timeline for event in events if event.HasField("timeline"))
    assert len(host.spans) <= 2**15 < sum(max(span.merged, 1) for span in host.spans)
    copies = [span for span in host.spans if host.kinds[span.kind] == "copy"]
    assert sum(span.bytes for span in copies) == 96 * checkpoints.MIB


def test_no_timeline_is_sent_unasked(cluster, model):
    cluster.add_workers(1)
    assert not any(event.HasField("timeline") for event in cluster.api.start("m", model, hosts=1))


def test_a_failed_load_has_the_coordinators_phases(large_file, path, gate):
    with started([*gate.everywhere(), *load_command(large_file, "--trace", path)]) as loading:
        gate.wait().fail(errno.EIO)
        gate.open()
        loading.finish().failed("input/output error")
    trace = read_trace(path)
    assert list(trace) == ["coordinator"]
    assert [span["name"] for span in trace["coordinator"][-2:]] == ["staging", "releasing"]


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_bad_path_is_refused_before_the_checkpoint_is_looked_at(tmp_path, ranks):
    bad = tmp_path / "no folder" / "trace.json"
    load(tmp_path / "no checkpoint", "--trace", bad, ranks=ranks).refused(bad, "no such file")


def test_a_bad_path_starts_no_load_of_the_service(cluster, model, tmp_path):
    cluster.cli("load", model, "--hosts", 1, "--trace", tmp_path).refused("is a directory")
    assert cluster.api.states() == {}


def test_a_checkpoint_is_not_overwritten(large_file):
    size = large_file.stat().st_size
    load(large_file, "--trace", large_file).refused("name of a checkpoint")
    assert large_file.stat().st_size == size


@pytest.mark.parametrize("service", [False, True])
def test_a_trace_that_cannot_be_written_fails_the_command(request, model, service):
    if service:
        cluster = request.getfixturevalue("cluster")
        cluster.add_workers(1)
        result = cluster.cli("load", model, "--hosts", 1, "--trace", "/dev/full")
    else:
        result = load(model, "--trace", "/dev/full")
    assert result.status == 1
    (error,) = result.messages("error")
    assert "cannot write the trace to /dev/full: No space left" in error
