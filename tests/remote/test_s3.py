"""s3:// addresses, against MinIO. What only AWS does comes from a stand-in in front of it."""

import ssl
import threading

import pytest

from tests.support import checkpoints, conformance
from tests.support.certificates import Authority
from tests.support.checkpoints import MIB
from tests.support.command import load, plan
from tests.support.loopback_service import Service, refused_in_secrecy
from tests.support.oracle import assert_shards

INDEX = "model.safetensors.index.json"
NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.fixture
def front(s3):
    with Service(lambda request: request.forward(s3.port)) as service:
        service.env = s3.env | {"AWS_ENDPOINT_URL_S3": service.url}
        yield service


def test_conformance(s3, tmp_path):
    conformance.check(s3.upload(conformance.write_fixture(tmp_path / "suite")), s3.env)


def test_loads_a_folder_an_index_and_a_file(s3, model):
    address, file = s3.upload(model), checkpoints.files_of(model)[0]
    for rest, source in ("", model), ("/", model), (f"/{INDEX}", model), (f"/{file.name}", file):
        assert_shards(load(address + rest, env=s3.env).report(), source)


def test_a_public_bucket_needs_no_keys_and_no_region(s3, model):
    env = {"AWS_ENDPOINT_URL": s3.endpoint}
    assert_shards(load(s3.upload(model, public=True), env=env).report(), model)


def test_a_whole_bucket_with_dots_in_its_name(s3, model):
    s3.client.create_bucket(Bucket="with.dots")
    plan("s3://with.dots", env=s3.env).refused("it is empty")
    for file in model.iterdir():
        s3.put(f"s3://with.dots/{file.name}", file.read_bytes())
    assert_shards(load("s3://with.dots", env=s3.env).report(), model)


@pytest.mark.parametrize("name", ["a b+c", "100%25 é日本", "?x=1&y#z", "<'~*:@,;$(!)\">", "a\tb"])
def test_awkward_keys(s3, tmp_path, name):
    file = checkpoints.write_file(tmp_path / "model.safetensors", checkpoints.SMALL_MODEL[1:2])
    folder = f"s3://{s3.BUCKET}/awkward/{name}"
    s3.put(f"{folder}/", b"")
    s3.put(f"{folder}/{name}.safetensors", file.read_bytes())
    assert_shards(load(folder, env=s3.env).report(), file)


@pytest.mark.slow
def test_weights_behind_a_thousand_other_keys(s3, front, model):
    address = s3.upload(model)
    for number in range(1001):
        s3.put(f"{address}/a{number}", b"")
    assert_shards(load(address, env=front.env).report(), model)
    assert any("continuation-token" in request.query for request in front.requests)


def test_short_pages(s3, front, model):
    def one_key_a_page(request):
        request.target = request.target.replace("max-keys=1000", "max-keys=1")
        return request.forward(s3.port)

    front.answer = one_key_a_page
    address = s3.upload(model, public=True)
    assert_shards(load(address, env=front.env | NO_KEYS).report(), model)
    assert sum("continuation-token" in request.query for request in front.requests) >= 2


@pytest.mark.slow
def test_a_private_authority(s3, model, tmp_path):
    ca, tls = Authority(tmp_path).ca, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with Service(lambda request: request.forward(s3.port), tls) as secure:
        env = s3.env | {"AWS_ENDPOINT_URL": secure.url, "AWS_CA_BUNDLE": str(ca)}
        assert_shards(load(s3.upload(model), env=env).report(), model)


@pytest.mark.parametrize(
    ("address", "changes", "causes"),
    [
        ("s3://private/absent", {}, ["no such object"]),
        ("s3://absent/model", {}, ["no bucket 'absent'"]),
        ("s3://private/model", NO_KEYS, ["no permission", "no credentials were found"]),
        ("s3://private/model", {"AWS_ACCESS_KEY_ID": "s3cret"}, ["InvalidAccessKeyId"]),
        ("s3://private/model", {"AWS_SECRET_ACCESS_KEY": "s3cret"}, ["SignatureDoesNotMatch"]),
        ("s3://private/model", {"AWS_SESSION_TOKEN": "s3cret"}, ["does not accept"]),
        ("s3://private/model", {"AWS_SECRET_ACCESS_KEY": ""}, ["incomplete"]),
        ("s3://private/model", {"AWS_SESSION_TOKEN": "s3cret\n"}, ["line break"]),
    ],
)
def test_each_cause_has_its_message(s3, address, changes, causes):
    secrets = ["s3cret", s3.env["AWS_SECRET_ACCESS_KEY"], s3.env["AWS_ACCESS_KEY_ID"]]
    refused_in_secrecy(load(address, env=s3.env | changes), secrets, address, *causes)


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (403, "RequestTimeTooSkewed", "clock"),
        (400, "ExpiredToken", "expired"),
        (403, "InvalidObjectState", "archived"),
        (403, "AccessDenied", "no permission (HTTP 403, AccessDenied) with the keys in AWS_"),
        (400, "s3cret", "unexpected answer (HTTP 400)"),
    ],
)
def test_only_an_errors_code_is_shown(front, status, code, cause):
    def echo(request):
        return status, f"<Error><Code>{code}</Code><Message>{request.headers}</Message></Error>"

    front.answer = echo
    result = load("s3://private/model", env=front.env | {"AWS_SESSION_TOKEN": "s3cret"})
    refused_in_secrecy(result, ["s3cret", "Signature="], cause)


def error(code, more=""):
    return f"<Error><Code>{code}</Code>{more}</Error>"


IRELAND = {"x-amz-bucket-region": "eu-west-1"}
MISDIRECTED = {
    "permanent": (301, error("PermanentRedirect"), IRELAND),
    "temporary": (307, error("TemporaryRedirect"), IRELAND),
    "in the header": (400, "", IRELAND),
    "in the body": (400, error("AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>")),
    "not named": (400, error("IllegalLocationConstraintException")),
}


@pytest.mark.parametrize("given", ["", "us-west-2"])
@pytest.mark.parametrize("refusal", MISDIRECTED)
def test_a_region_is_a_first_guess(s3, front, model, given, refusal):
    def region_of(request):
        return request.headers["Authorization"].split("/")[2]

    def in_ireland(request):
        if region_of(request) == "eu-west-1":
            return request.forward(s3.port)
        if (request.method, request.target, refusal) == ("HEAD", "/private/", "not named"):
            return 403, "", IRELAND
        return MISDIRECTED[refusal]

    front.answer = in_ireland
    assert_shards(load(s3.upload(model), env=front.env | {"AWS_REGION": given}).report(), model)
    regions = [region_of(request) for request in front.requests]
    assert regions[0] == (given or "us-east-1")
    assert set(regions[3:]) == {"eu-west-1"}


def test_an_endpoint_that_does_not_serve_the_buckets_region(front):
    front.answer = lambda request: MISDIRECTED["permanent"]
    load("s3://private/model", env=front.env).refused("in eu-west-1", "AWS_ENDPOINT_URL_S3")


def test_a_transient_code_is_retried_for_every_kind_of_request(s3, front, large_file):
    spoilt, lock = set(), threading.Lock()

    def spoil_the_first(request):
        kind = request.method, "list-type" in request.query, min(request.start, 1)
        with lock:
            is_first = kind not in spoilt
            spoilt.add(kind)
        return (400, error("RequestTimeout")) if is_first else request.forward(s3.port)

    front.answer = spoil_the_first
    assert_shards(load(s3.upload(large_file), env=front.env).report(), large_file)
    assert spoilt >= {("HEAD", False, -1), ("GET", True, -1), ("GET", False, 1)}


def test_an_object_replaced_in_mid_load_fails_it(s3, front, large_file):
    address, lock, statuses = s3.upload(large_file), threading.Lock(), []
    others = [large_file.read_bytes()[:-8] + b"replaced"]

    def replace_once(request):
        with lock:
            if request.start > 16 * MIB and others:
                s3.put(address, others.pop())
        answer = request.forward(s3.port)
        statuses.append(answer[0])
        return answer

    front.answer = replace_once
    load(address, env=front.env).failed(address, "replaced")
    assert 412 in statuses
