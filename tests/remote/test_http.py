"""Checkpoints on a web server."""

import base64
import json
import socket
import ssl
import sys
from urllib.parse import urlsplit

import pytest

import weightlift
from tests.support import checkpoints, conformance, oracle
from tests.support.certificates import Authority
from tests.support.command import load, load_command, mpirun, plan, run
from tests.support.faulty_proxy import FaultyProxy, answer, for_data, ignore_range, rewrite, stall
from tests.support.loopback_service import Service
from tests.support.waiting import eventually

INDEX = "model.safetensors.index.json"
NO_VERSION = rewrite({"etag": None, "last-modified": None})
NOW = "Tue, 04 Mar 2025 12:00:00 GMT"
CA_VARIABLES = ["CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR"]


def trusting(path, variable="SSL_CERT_FILE"):
    return dict.fromkeys(CA_VARIABLES, "") | {variable: str(path)}


def by_proxy(**variables):
    return {"no_proxy": "", "NO_PROXY": "", "http_proxy": "", "https_proxy": ""} | variables


def test_local_storage_conforms(tmp_path):
    conformance.check(conformance.write_fixture(tmp_path))


@pytest.mark.parametrize("https", [False, True])
def test_web_storage_conforms(https, nginx, tmp_path):
    address = nginx.serve(conformance.write_fixture(tmp_path), https=https)
    conformance.check(address, trusting(nginx.ca_file))


@pytest.mark.parametrize("autoindex", [True, False])
@pytest.mark.parametrize("ending", ["", "/", f"/{INDEX}"])
def test_loads_a_folder_or_its_index(ending, autoindex, nginx, model):
    address = nginx.serve(model, autoindex=autoindex)
    oracle.assert_shards(load(address + ending).report(), model)
    assert {entry["method"] for entry in nginx.requests(address)} == {"GET"}


def test_a_folder_with_no_index_page_is_asked_for_usual_names_only(nginx, model):
    (model / INDEX).unlink()
    address = nginx.serve(model, autoindex=False)
    load(address).refused(address, "no index page", "give the address of its file")
    file = checkpoints.write_file(model / "model.fp16.safetensors", checkpoints.SMALL_MODEL)
    oracle.assert_shards(load(address, "--variant=fp16").report(), file)


def test_odd_names_are_escaped_whether_given_listed_or_indexed(nginx, tmp_path):
    folder, name = tmp_path / "my model", "50% a+b #1? größe.safetensors"
    file = checkpoints.write_file(folder / name, checkpoints.SMALL_MODEL)
    address = nginx.serve(folder)
    escaped = "50%25%20a%2Bb%20%231%3F%20gr%C3%B6%C3%9Fe.safetensors"
    oracle.assert_shards(load(f"{address.replace(' ', '%20')}/{escaped}").report(), file)
    oracle.assert_shards(load(address).report(), file)
    weight_map = {tensor.name: name for tensor in checkpoints.SMALL_MODEL}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    oracle.assert_shards(load(f"{address}/{INDEX}").report(), file)


def test_a_listed_name_may_look_like_an_escape(nginx, tmp_path):
    file = checkpoints.write_file(tmp_path / "m" / "a%20b.safetensors", checkpoints.SMALL_MODEL)
    oracle.assert_shards(load(nginx.serve(file.parent)).report(), file)


def test_a_plan_takes_a_few_requests_and_little_beyond_the_header(nginx, large_file):
    address = nginx.serve(large_file, autoindex=False)
    plan(address).report()
    requests = nginx.requests(address)
    assert len(requests) <= 4, requests
    assert sum(entry["bytes"] for entry in requests) < 20_000


def test_a_load_fetches_each_byte_once_over_connections_that_it_reuses(nginx, tmp_path):
    file = tmp_path / "zeros.safetensors"
    checkpoints.write_sparse(file, [checkpoints.Tensor("zeros", "U8", (320, 2**20))])
    address = nginx.serve(file)
    run(["weightlift", "load", address, "--devices=cpu"]).succeeded()
    requests = nginx.requests(address)
    assert 1 <= sum(entry["bytes"] for entry in requests) / file.stat().st_size < 1.02
    assert 1 < len({entry["connection"] for entry in requests}) <= 64 < len(requests) < 320


@pytest.mark.parametrize(
    "headers",
    [
        {"etag": None, "last-modified": None},
        {"etag": 'W/"weak"', "last-modified": None},
        {"etag": '""', "last-modified": None},
        {"etag": None, "last-modified": "Thu, 01 Jan 1970 00:00:01 GMT"},
        pytest.param({"etag": None, "last-modified": NOW, "date": NOW}, marks=pytest.mark.slow),
    ],
)
def test_a_file_with_no_version_is_refused(headers, nginx, model):
    with FaultyProxy(nginx.port, lambda _: rewrite(headers)) as proxy:
        address = proxy.address(nginx.serve(model))
        load(address).refused("model-00001", "ETag", "--allow-unversioned")
        with pytest.raises(ValueError, match="allow_unversioned"):
            weightlift.load(address, framework="numpy")


@pytest.mark.slow
def test_a_time_pins_even_a_file_that_was_just_written(nginx, model):
    with FaultyProxy(nginx.port, lambda _: rewrite({"etag": None})) as proxy:
        report = load(proxy.address(nginx.serve(model))).report()
    oracle.assert_shards(report, model)
    assert not any("ETag" in note for note in report["hosts"][0]["fallbacks"])


def test_a_host_whose_own_address_has_no_version_is_refused(nginx, model):
    with FaultyProxy(nginx.port, lambda _: NO_VERSION) as proxy:
        job = mpirun(load_command(model), load_command(proxy.address(nginx.serve(model))))
        run(job).refused("rank 1", "--allow-unversioned")


def test_a_file_with_no_version_loads_if_allowed_and_says_so(nginx, large_file):
    with FaultyProxy(nginx.port, lambda _: NO_VERSION) as proxy:
        report = load(proxy.address(nginx.serve(large_file)), "--allow-unversioned").report()
    oracle.assert_shards(report, large_file)
    assert any("no ETag" in note for note in report["hosts"][0]["fallbacks"])


def test_a_file_with_no_version_loads_under_mpirun_and_from_python(nginx, model):
    with FaultyProxy(nginx.port, lambda _: NO_VERSION) as proxy:
        address = proxy.address(nginx.serve(model))
        report = load(address, "--layout=fsdp", "--allow-unversioned", ranks=2).report()
        loaded = weightlift.load(address, framework="numpy", allow_unversioned=True)
    oracle.assert_shards(report, model, oracle.FSDP, {"fsdp": 2})
    local = weightlift.load(model, framework="numpy")
    assert {k: v.tobytes() for k, v in loaded.items()} == {k: v.tobytes() for k, v in local.items()}


def test_workers_compare_files_that_have_no_version(cluster, nginx, tmp_path):
    tensors = [checkpoints.Tensor("w", "U8", (64, 1024))]
    files = [
        checkpoints.write_file(tmp_path / f"{i}/w.safetensors", tensors, seed=i) for i in (0, 1)
    ]

    def serving(file):
        path = urlsplit(nginx.serve(file)).path

        def own_copy(exchange):
            exchange.path = path
            NO_VERSION(exchange)

        return FaultyProxy(nginx.port, lambda s: own_copy if s.target == address else answer(404))

    address = f"http://127.0.0.1:{nginx.port}/w.safetensors"
    with serving(files[0]) as one, serving(files[1]) as other:
        for i, proxy in enumerate([one, other]):
            env = by_proxy(http_proxy=proxy.url)
            cluster.spawn_worker(f"node{i}", allow=[address], env=env).registered()
        eventually(cluster.api.connected, lambda ids: len(ids) == 2)
        command = ["load", address, "--hosts=2", "--strategy=local"]
        cluster.cli(*command).refused("--allow-unversioned")
        cluster.cli(*command, "--allow-unversioned").refused("differs")


@pytest.mark.parametrize("whole", [True, False])
def test_an_index_page_with_no_length_must_be_closed(whole, nginx, model):
    def unframed(exchange):
        page = exchange.fetch()[2]
        page = page if whole else page[: page.rindex(b"<a ")]
        exchange.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n" + page)
        exchange.close_connection = True

    with FaultyProxy(
        nginx.port, lambda s: unframed if s.target.endswith("model/") else None
    ) as proxy:
        result = load(proxy.address(nginx.serve(model)) + "/")
    assert proxy.faults
    if whole:
        oracle.assert_shards(result.report(), model)
    else:
        result.failed("index page", "cut short")


def test_a_server_with_no_ranges_gives_its_index_and_is_refused_for_weights(nginx, model):
    with FaultyProxy(nginx.port, lambda _: ignore_range) as proxy:
        load(proxy.address(nginx.serve(model))).refused("of-00002.safetensors", "ignores Range")


@pytest.mark.parametrize("ending", ["/none", "/none.safetensors"])
def test_not_found_and_no_permission_differ(ending, nginx, model):
    address = nginx.serve(model) + ending
    load(address).refused(address, "not found")
    with FaultyProxy(nginx.port, lambda _: answer(403)) as proxy:
        load(proxy.address(address)).refused(ending, "no permission", "403")


def test_a_page_in_place_of_the_file_is_named():
    with Service(lambda _: (200, "<html>Sign in</html>", {"Content-Type": "text/html"})) as site:
        load(f"{site.url}/model.safetensors").refused("web page")


def test_an_address_that_is_none_is_refused():
    result = load("http://user:hunter2@127.0.0.1:port/model?hunter3")
    assert "hunter" not in result.refused("not a valid")


def test_secrets_go_with_every_request_and_into_no_output(nginx, model):
    address = nginx.serve(model) + f"/{INDEX}"
    given = address.replace("//", "//me:hunter%402@") + "?sig=hunter%2B3"
    result = load(given)
    oracle.assert_shards(result.report(), model)
    for entry in nginx.requests(address):
        assert entry["uri"].endswith("?sig=hunter%2B3")
        assert entry["authorization"] == "Basic " + base64.b64encode(b"me:hunter@2").decode()
    missing = load(given.replace(INDEX, "none.json"))
    missing.refused("none.json")
    assert "hunter" not in result.stdout + result.stderr + missing.stderr


def test_loads_from_a_presigned_address(s3, large_file):
    bucket, key = s3.upload(large_file).removeprefix("s3://").split("/", 1)
    address = s3.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
    oracle.assert_shards(load(address).report(), large_file)
    load(address.partition("?")[0]).refused("no permission")


def test_dot_segments_are_the_servers_to_resolve(nginx, model):
    address = nginx.serve(model)
    oracle.assert_shards(load(f"{address}/../model/{INDEX}").report(), model)
    assert all("/model/../model/" in entry["uri"] for entry in nginx.requests(address))


def test_a_server_that_is_not_there_is_given_up_soon():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused.getsockname()[1]}/model"
        load(address).failed(address, "refused", "gave up after")


@pytest.mark.parametrize("variable", CA_VARIABLES)
def test_each_variable_names_the_authorities(variable, nginx, model, tmp_path):
    trusted = tmp_path / "ca.pem"
    trusted.write_bytes(nginx.ca_file.read_bytes())
    if variable == "SSL_CERT_DIR":
        run(["openssl", "rehash", tmp_path]).succeeded()
        trusted = tmp_path
    report = load(nginx.serve(model, https=True), env=trusting(trusted, variable)).report()
    oracle.assert_shards(report, model)


def test_a_certificate_of_another_authority_or_host_is_not_trusted(nginx, model):
    address = nginx.serve(model, https=True)
    load(address, env=trusting("")).failed("certificate", "SSL_CERT_FILE")
    renamed = address.replace("127.0.0.1", "localhost")
    load(renamed, env=trusting(nginx.ca_file)).failed("certificate")
    assert not nginx.requests(address)


def test_a_redirect_from_https_to_http_is_not_followed(nginx, model, tmp_path):
    authority, tls = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    plain = nginx.serve(model)
    with Service(lambda _: (302, "", {"Location": plain}), tls) as site:
        load(f"{site.url}/model", env=trusting(authority.ca)).refused("from https to http")
    assert not nginx.requests(plain)


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "https_proxy"])
def test_a_forward_proxy_is_used_unless_ruled_out(variable, nginx, model):
    https = variable == "https_proxy"
    address = nginx.serve(model, https=https)
    with FaultyProxy(nginx.tls_port if https else nginx.port) as proxy:
        env = trusting(nginx.ca_file) | by_proxy(**{variable: proxy.url.replace("//", "//a:b@")})
        load(address, env=env | {"no_proxy": "127.0.0.1"}).succeeded()
        assert not proxy.requests
        oracle.assert_shards(load(address, env=env).report(), model)
    assert {seen.method for seen in proxy.requests} == {"CONNECT" if https else "GET"}
    assert {seen.headers["Proxy-Authorization"] for seen in proxy.requests} == {"Basic YTpi"}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_refuses_is_named_without_its_password(scheme, nginx, model):
    with FaultyProxy(nginx.port, lambda _: answer(407)) as proxy:
        env = by_proxy(**{f"{scheme}_proxy": proxy.url.replace("//", "//me:hunter2@")})
        result = load(nginx.serve(model, https=scheme == "https"), env=env)
    result.refused("proxy", "407")
    assert "hunter2" not in result.stderr


FORKS = """
import os, sys, weightlift
def read():
    return {k: v.tobytes() for k, v in weightlift.load(sys.argv[1], framework="numpy").items()}
before = read()
if (child := os.fork()) == 0:
    sys.exit(read() != before)
assert read() == before
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_and_its_parent_both_go_on_loading(nginx, large_file):
    address = nginx.serve(large_file, https=True)
    run([sys.executable, "-c", FORKS, address], trusting(nginx.ca_file)).succeeded()


LEAVES = """
import sys, threading, urllib.request, weightlift
options = {"framework": "numpy"}
threading.Thread(target=weightlift.load, args=sys.argv[1:2], kwargs=options, daemon=True).start()
asking = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while asking.open(sys.argv[2]).read() != b"True":
    pass
"""


def test_a_program_may_exit_with_reads_in_flight(nginx, large_file):
    with (
        FaultyProxy(nginx.port, for_data(stall)) as proxy,
        Service(lambda _: (200, str(proxy.faults["stall"] > 4))) as witness,
    ):
        address = proxy.address(nginx.serve(large_file))
        run([sys.executable, "-c", LEAVES, address, witness.url]).succeeded()
