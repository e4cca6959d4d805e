"""Servers that fail, lie or change their objects, by way of a proxy in front of real ones."""

import contextlib
import os
import re
import signal
import time

import pytest

from tests.support import checkpoints, oracle
from tests.support.command import load, load_command, started
from tests.support.faulty_proxy import (
    FaultyProxy,
    answer,
    cut_short,
    first,
    for_data,
    ignore_range,
    one_in_ten,
    reset,
    rewrite,
    stall,
)
from tests.support.waiting import eventually

MIB = 2**20


def tensors(count, mib):
    return [checkpoints.Tensor(f"layer{i}", "U8", (mib, MIB)) for i in range(count)]


@pytest.fixture
def file(tmp_path):
    return checkpoints.write_file(tmp_path / "w.safetensors", tensors(2, 3))


@pytest.fixture
def behind(nginx, file):
    """Starts a proxy in front of `file`, and gives it and the file's address there."""
    with contextlib.ExitStack() as stack:

        def start(choose):
            proxy = stack.enter_context(FaultyProxy(nginx.port, choose))
            return proxy, proxy.address(nginx.serve(file))

        yield start


def data_requests(proxy):
    return [seen for seen in proxy.requests if seen.is_data]


@pytest.mark.parametrize("store", ["nginx", "s3"])
def test_every_digest_is_right_with_one_request_in_ten_spoilt(store, request, tmp_path):
    model = checkpoints.write_folder(tmp_path / "model", tensors(24, 2), files=12)
    server = request.getfixturevalue(store)
    with FaultyProxy(server.port, one_in_ten(seed=7)) as proxy:
        if store == "s3":
            address, env = server.upload(model), server.env | {"AWS_ENDPOINT_URL": proxy.url}
        else:
            address, env = proxy.address(server.serve(model)), {}
        report = load(address, "--layout=fsdp", devices="2xcpu", env=env).report()
    oracle.assert_shards(report, model, oracle.FSDP, {"fsdp": 2})
    assert proxy.faults.total() >= len(proxy.requests) // 10
    assert proxy.faults.keys() == {"cut_short", "reset", "429", "500", "503"}


@pytest.mark.parametrize(
    "fault", [reset, *map(answer, (408, 429, 502, 504))], ids=lambda fault: fault.__name__
)
def test_passing_faults_are_retried_from_the_first_request_on(fault, behind, file):
    opening, reading = first(2, fault, among=bool), first(3, fault)
    proxy, address = behind(lambda seen: opening(seen) or reading(seen))
    oracle.assert_shards(load(address).report(), file)
    assert proxy.faults.total() == 5


def test_short_bodies_resume_where_they_ended_for_as_long_as_they_bring_bytes(behind, file):
    # Each is halved over and over, more often than failures in a row are borne.
    proxy, address = behind(lambda s: cut_short if s.start > 0 and s.stop - s.start > 50 else None)
    oracle.assert_shards(load(address).report(), file)
    assert sum(seen.stop == data_requests(proxy)[-1].stop for seen in proxy.requests) > 12
    assert proxy.bytes_sent < 1.01 * file.stat().st_size


def shorter_range(exchange):
    last = exchange.seen.start + 99_999
    exchange.headers.replace_header("Range", f"bytes={exchange.seen.start}-{last}")
    exchange.send(*exchange.fetch())


def ends_early_with_no_length(exchange):
    _, headers, body = exchange.fetch()
    head = "".join(f"{k}: {v}\r\n" for k, v in headers.items() if k != "content-length")
    exchange.wfile.write(f"HTTP/1.1 206 Partial\r\n{head}\r\n".encode() + body[:-1])
    exchange.close_connection = True


@pytest.mark.parametrize("fault", [shorter_range, ends_early_with_no_length])
def test_the_rest_is_fetched_of_a_body_that_ends_in_good_order(fault, behind, file):
    proxy, address = behind(for_data(fault))
    oracle.assert_shards(load(address).report(), file)
    assert proxy.faults


def test_a_retry_waits_for_as_long_as_it_was_told(behind, file):
    times, busy = [], first(1, answer(503, {"retry-after": 1}), among=bool)
    _, address = behind(lambda seen: times.append(time.monotonic()) or busy(seen))
    oracle.assert_shards(load(address).report(), file)
    assert times[1] - times[0] >= 1


@pytest.mark.slow
@pytest.mark.parametrize("header", [{"retry-after": 3}, {"ratelimit": '"api";r=0;t=3'}], ids=min)
def test_a_wait_that_was_asked_for_is_no_stall(behind, file, header):
    """The first request is the scan's, and the other a read."""
    busy = answer(429, header)
    scanning, reading = first(1, busy, among=bool), first(1, busy)
    proxy, address = behind(lambda seen: scanning(seen) or reading(seen))
    oracle.assert_shards(load(address, "--stall-timeout=1.5").report(), file)
    assert proxy.faults.total() == 2


@pytest.mark.slow
def test_waits_while_hosts_open_and_exchange_are_no_stall(behind, file):
    busy = answer(429, {"retry-after": 4})

    def after_the_scan(seen):
        """Whether it opens the file, whose header has been read already."""
        opens = seen.target.endswith(file.name) and seen.stop == 1
        return opens and any(earlier.stop > 8 for earlier in proxy.requests)

    opening, reading = first(1, busy, among=after_the_scan), first(1, busy)
    proxy, address = behind(lambda seen: opening(seen) or reading(seen))
    report = load(address, "--stall-timeout=2.5", "--strategy=exchange", ranks=2).report()
    oracle.assert_shards(report, file, mesh={"replicate": 2})
    assert proxy.faults.total() == 2


@pytest.mark.slow
def test_a_stall_after_such_a_wait_is_still_one(behind):
    busy = first(1, answer(429, {"retry-after": 1}))
    proxy, address = behind(lambda seen: busy(seen) or for_data(stall)(seen))
    load(address, "--stall-timeout=1.5").failed("has stalled")
    assert proxy.faults.keys() == {"429", "stall"}


def test_a_straggler_is_hedged(behind, file):
    open_at_retry = []

    def straggle(exchange):
        stall(exchange)
        # A retry would come only after this connection was given up.
        open_at_retry.extend(s for s in data_requests(proxy) if s.stop == exchange.seen.stop)

    proxy, address = behind(first(1, straggle))
    oracle.assert_shards(load(address).report(), file)
    slow, hedge = eventually(lambda: open_at_retry)
    assert hedge.start == (slow.start + slow.stop) // 2
    assert proxy.bytes_sent < 1.01 * file.stat().st_size


@pytest.mark.slow
def test_a_stall_with_no_peers_is_given_up_and_resumed(behind, file):
    # The header is the first thing read, so nothing tells how long it should take.
    proxy, address = behind(first(1, stall, among=lambda seen: seen.stop > 1))
    oracle.assert_shards(load(address).report(), file)
    slow, rest = [seen for seen in proxy.requests if seen.stop > 1][:2]
    assert (rest.start, rest.stop) == (slow.stop // 2, slow.stop)


@pytest.mark.slow
def test_a_fault_that_lasts_ends_the_load_with_its_cause(behind):
    proxy, address = behind(for_data(answer(503)))
    load(address).failed("w.safetensors", "HTTP 503", "gave up after 11 attempts")
    assert proxy.faults["503"] <= 11 * len({seen.start for seen in data_requests(proxy)})


def shifted(exchange):
    seen = exchange.seen
    exchange.headers.replace_header("Range", f"bytes={seen.start - 1}-{seen.stop - 2}")
    exchange.send(*exchange.fetch())


def other_size(exchange):
    status, headers, body = exchange.fetch()
    exchange.send(status, headers | {"content-range": headers["content-range"] + "0"}, body)


def overlong(exchange):
    status, headers, body = exchange.fetch()
    del headers["content-length"]
    exchange.send(status, headers, body + b"more")


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (ignore_range, 2, "ignores Range"),
        (rewrite({"content-encoding": "gzip"}), 2, "Content-Encoding 'gzip'"),
        (shifted, 1, "other bytes than those asked for"),
        (overlong, 1, "other bytes than those asked for"),
        (rewrite({"content-range": None}), 1, "other bytes than those asked for"),
        (other_size, 1, "was replaced"),
        (rewrite({"etag": '"another"'}), 1, "was replaced"),
        (answer(412), 1, "was replaced"),
        (answer(404), 1, "was removed"),
        (answer(403), 2, "no permission"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_bytes_that_cannot_be_trusted_end_the_load(fault, status, words, behind):
    proxy, address = behind(for_data(fault))
    load(address).error(status, "w.safetensors", words)
    assert proxy.faults


def weak_tag_alone(exchange):
    status, headers, body = exchange.fetch()
    assert "If-Match" not in exchange.headers
    headers.pop("last-modified", None)
    exchange.send(status, headers | {"etag": "W/" + headers.get("etag", "")}, body)


@pytest.mark.parametrize("validator", [None, weak_tag_alone, rewrite({"etag": 'W/"same"'})])
def test_a_file_that_is_replaced_in_mid_load_fails_it(validator, behind, file, tmp_path):
    newer = checkpoints.write_file(tmp_path / "newer", tensors(2, 3), seed=1)
    os.utime(newer, (0, file.stat().st_mtime + 60))

    def choose(seen):
        if len(data_requests(proxy)) == 3 and seen.is_data:
            newer.replace(file)
        return validator

    proxy, address = behind(choose)
    flags = ["--allow-unversioned"] if validator is weak_tag_alone else []
    load(address, *flags).failed("w.safetensors", "was replaced")


def test_a_signal_ends_a_load_whose_reads_all_hang(behind):
    proxy, address = behind(for_data(stall))
    with started(load_command(address)) as process:
        eventually(lambda: proxy.faults["stall"] >= 2)
        process.popen.send_signal(signal.SIGINT)
        assert process.finish().status not in (0, -signal.SIGSEGV, -signal.SIGABRT)
    stops = [seen.stop for seen in data_requests(proxy)]
    assert len(stops) == len(set(stops)), "it sat out a stall, and tried again"


class Signer:
    """Redirects to a second origin, where each signature is good for `uses` requests."""

    def __init__(self, uses, expired):
        self._uses, self._expired, self.left, self.target = uses, expired, [], None

    def redirect(self, seen):
        self.left.append(self._uses)
        path = seen.target.partition("?")[0]
        return answer(302, {"location": f"{self.target.url}{path}?signed={len(self.left) - 1}"})

    def check(self, seen):
        number = int(re.fullmatch(r"[^?]*\?signed=(\d+)", seen.target)[1])
        self.left[number] -= 1
        return answer(self._expired) if self.left[number] < 0 else None


@pytest.fixture
def signed(behind, nginx):
    with contextlib.ExitStack() as stack:

        def start(uses, expired=403):
            signer = Signer(uses, expired)
            signer.target = stack.enter_context(FaultyProxy(nginx.port, signer.check))
            return signer.target, *behind(signer.redirect)

        yield start


def test_a_redirect_is_remembered_and_gets_no_secrets(signed, file):
    target, origin, address = signed(uses=1000)
    address = address.replace("//", "//user:hunter2@") + "?token=hunter3"
    oracle.assert_shards(load(address).report(), file)
    assert all(seen.headers["Authorization"] for seen in origin.requests)
    assert not data_requests(origin)
    assert data_requests(target)
    for seen in target.requests:
        assert "Authorization" not in seen.headers
        assert "hunter" not in f"{seen.target} {seen.headers}"


@pytest.mark.parametrize("expired", [400, 403, 410])
def test_an_expired_redirect_is_renewed(expired, signed, file):
    target, origin, address = signed(uses=5, expired=expired)
    oracle.assert_shards(load(address).report(), file)
    assert target.faults[str(expired)]
    assert sum("Range" not in seen.headers for seen in origin.requests) > 1


def test_each_request_gets_its_own_redirect_if_none_can_be_shared(signed, file):
    target, origin, address = signed(uses=1)
    oracle.assert_shards(load(address).report(), file)
    assert target.faults["403"]
    assert data_requests(origin)


def test_the_search_for_a_redirect_downloads_no_body(signed, file):
    written = []

    def endless(exchange):
        exchange.send(200, {"content-length": 256 * MIB}, b"")
        for _ in range(256):
            written.append(exchange.wfile.write(bytes(MIB)))

    _, origin, address = signed(uses=1000)
    redirect = origin.choose
    origin.choose = lambda s: redirect(s) if s.stop or s.target.endswith("/") else endless
    oracle.assert_shards(load(address).report(), file)
    assert sum(written) < 64 * MIB  # What the sockets' buffers take.
    assert 1 <= origin.faults["endless"] <= 2  # Once for each time that the file is opened.


def test_a_redirect_that_is_never_good_is_refused_without_its_signature(signed):
    target, _, address = signed(uses=1000)
    target.choose = for_data(answer(403))
    assert "signed=" not in load(address).refused("no permission")


@pytest.mark.parametrize(
    ("location", "words"),
    [("w.safetensors", "more than 10 times"), ("file:///nonexistent", "no http:// or https://")],
)
def test_a_redirect_that_leads_nowhere_is_refused(location, words, behind):
    _, address = behind(lambda _: answer(307, {"location": location}))
    load(address).refused(words)
