"""Where a redirect may lead a worker. Every server is the test's own, on loopback."""

import json
import socket
import ssl

import pytest

from tests.support.certificates import Authority
from tests.support.checkpoints import SMALL_MODEL, write_file
from tests.support.command import load
from tests.support.faulty_proxy import FaultyProxy
from tests.support.hub import Hub
from tests.support.loopback_service import Service
from tests.support.namespaces import unshared
from tests.support.oracle import assert_shards

pytestmark = pytest.mark.slow

SECRET = "the-password-is-hunter2"


def serving(files, tls=None):
    """`files` has the bytes at each path, or the address that the path redirects to."""

    def answer(request):
        found = files.get(request.path)
        if found is None:
            return 404, ""
        if isinstance(found, str):
            return 302, "", {"Location": found}
        if request.start < 0:
            return 200, found, {"ETag": '"1"'}
        part = found[request.start : int(request.headers["Range"].rsplit("-")[-1]) + 1]
        span = f"bytes {request.start}-{request.start + len(part) - 1}/{len(found)}"
        return 206, part, {"ETag": '"1"', "Content-Range": span}

    return Service(answer, tls)


@pytest.fixture
def weights(tmp_path):
    return write_file(tmp_path / "w.safetensors", SMALL_MODEL)


@pytest.fixture
def with_names(tmp_path):
    """Words before a command for which inside.test is this machine, and no name server is asked."""
    (tmp_path / "hosts").write_text("127.0.0.1 localhost inside.test\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    script = (
        'for f in hosts nsswitch.conf; do mount --bind "$0/$f" /etc/$f || exit; done; exec "$@"'
    )
    return [*unshared("--mount"), "sh", "-c", script, tmp_path]


def resident(cluster, address):
    return cluster.cli("load", address, "--hosts=1", "--name=m", "--digest", "--json")


def by_proxy(proxy):
    return {"http_proxy": proxy.url, "https_proxy": proxy.url, "no_proxy": "127.0.0.1"}


@pytest.mark.parametrize("host", ["127.0.0.1", "2130706433", "inside.test"])
def test_a_server_that_is_not_allowed_is_not_even_connected_to(cluster, with_names, weights, host):
    with socket.create_server(("127.0.0.1", 0)) as inside:
        port = inside.getsockname()[1]
        files = {"/w.safetensors": weights.read_bytes()}
        files["/moved.safetensors"] = f"http://{host}:{port}/secret?key={SECRET}"
        with serving(files) as site:
            cluster.add_workers(1, allow=[site.url], under=with_names, env={"no_proxy": "*"})
            resident(cluster, f"{site.url}/w.safetensors").succeeded()
            error = resident(cluster, f"{site.url}/moved.safetensors").refused("--allow", port)
        inside.setblocking(False)
        with pytest.raises(BlockingIOError):
            inside.accept()
    assert SECRET not in error
    assert cluster.api.states()["m", 1] == "READY"


def test_an_open_connection_does_not_lead_out_of_the_prefix(cluster, with_names, weights):
    files = {"/private/w.safetensors": weights.read_bytes(), "/open/blob": weights.read_bytes()}
    files |= {
        "/open/in.safetensors": "blob?signed",
        "/open/out.safetensors": "/private/w.safetensors",
    }
    files["/open/up.safetensors"] = "/open/%2e%2e/private/w.safetensors"
    with serving(files) as site:
        prefix = f"http://inside.test:{site.server_port}/open"
        cluster.add_workers(1, allow=[prefix], under=with_names, env={"no_proxy": "*"})
        assert_shards(resident(cluster, f"{prefix}/in.safetensors").report(), weights)
        for name in "out", "up":
            resident(cluster, f"{prefix}/{name}.safetensors").refused("--allow")
    assert not [seen for seen in site.requests if "private" in seen.path]


def test_a_redirect_to_another_allowed_prefix_is_followed(cluster, weights):
    with (
        serving({"/blobs/1": weights.read_bytes()}) as store,
        serving({"/w.safetensors": f"{store.url}/blobs/1?signed"}) as site,
    ):
        cluster.add_workers(1, allow=[site.url, f"{store.url}/blobs/"])
        assert_shards(resident(cluster, f"{site.url}/w.safetensors").report(), weights)


def test_a_redirect_in_mid_load_is_judged_too(cluster, weights):
    with serving({"/w": weights.read_bytes()}) as inside, serving({}) as site:

        def redirect_all_but_the_first_byte(request):
            if request.headers["Range"] != "bytes=0-0":
                return 302, "", {"Location": f"{inside.url}/w"}
            size = weights.stat().st_size
            return 206, b"x", {"ETag": '"1"', "Content-Range": f"bytes 0-0/{size}"}

        site.answer = redirect_all_but_the_first_byte
        cluster.add_workers(1, allow=[site.url])
        resident(cluster, f"{site.url}/w.safetensors").refused("--allow")
    assert not inside.requests


def test_the_hub_still_leads_to_its_cdn(cluster, tmp_path, large_file):
    with Hub(tmp_path / "hub") as hub:
        hub.push("org/model", tmp_path)
        cluster.add_workers(1, allow=["hf://org"], env=hub.env)
        assert_shards(resident(cluster, "hf://org/model").report(), large_file)
        assert hub.paths("cdn")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_is_no_way_around(cluster, with_names, weights, tmp_path, scheme):
    authority, tls = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue("inside", "subjectAltName=DNS:inside.test")
    tls.load_cert_chain(tmp_path / "inside.pem", tmp_path / "inside.key")
    blobs = {"/open/w": weights.read_bytes(), "/private/w": weights.read_bytes()}
    with (
        serving(blobs, tls if scheme == "https" else None) as inside,
        FaultyProxy(inside.server_port) as proxy,
    ):
        origin = f"{scheme}://inside.test:{inside.server_port}"
        with serving({f"/{n}.safetensors": f"{origin}/{n}/w" for n in ("open", "private")}) as site:
            env = by_proxy(proxy) | {"CURL_CA_BUNDLE": str(authority.ca)}
            cluster.add_workers(1, allow=[site.url, f"{origin}/open"], under=with_names, env=env)
            assert_shards(resident(cluster, f"{site.url}/open.safetensors").report(), weights)
            resident(cluster, f"{site.url}/private.safetensors").refused("proxy", "--allow")
    assert proxy.requests
    assert {seen.path for seen in inside.requests} == {"/open/w"}


def test_without_allow_a_remote_server_cannot_name_this_machine(with_names, weights):
    with serving({"/w": weights.read_bytes()}) as inside:
        moved = {"/w.safetensors": f"http://inside.test:{inside.server_port}/w"}
        with serving(moved) as site, FaultyProxy(site.server_port) as proxy:
            env = by_proxy(proxy) | {"no_proxy": "inside.test"}
            result = load("http://remote.test/w.safetensors", env=env, under=with_names)
    result.refused("loopback")
    assert not inside.requests


@pytest.mark.parametrize("name", ["w.safetensors", "model.safetensors.index.json"])
def test_a_reply_that_is_no_checkpoint_is_never_quoted(cluster, name):
    files = {f"/{name}": "/reply"}
    with serving(files) as site:
        cluster.add_workers(1, allow=[site.url])
        for reply in SECRET, f"<key>{SECRET}</key>", json.dumps({"key": SECRET}):
            files["/reply"] = reply.encode()
            assert SECRET not in resident(cluster, f"{site.url}/{name}").refused(
                "not a safetensors"
            )
    assert SECRET not in cluster.coordinator.log()
