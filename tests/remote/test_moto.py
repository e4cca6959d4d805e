"""A second opinion on S3, STS and instance metadata, from a server that others have written."""

import sys
import urllib.request

import boto3
import pytest
from botocore.config import Config

from bench.rig.s3_server import reserved_port, serving
from tests.support.command import load
from tests.support.loopback_service import Service
from tests.support.oracle import assert_shards

pytestmark = pytest.mark.slow  # It takes seconds to start.

ROLE = "arn:aws:iam::123456789012:role/reader"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with reserved_port() as port:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        log = tmp_path_factory.mktemp("moto") / "log"
        with serving(command, {}, log, lambda: opener.open(f"http://127.0.0.1:{port}").close()):
            yield port


@pytest.mark.parametrize("source", ["keys", "role", "web identity", "instance"])
def test_each_source_of_keys(port, model, tmp_path, source):
    client = boto3.Session("a", "b", region_name="us-east-1").client(
        "s3", endpoint_url=f"http://127.0.0.1:{port}", config=Config(proxies={})
    )
    client.create_bucket(Bucket="models")
    for file in model.iterdir():
        client.put_object(Bucket="models", Key=f"m/{file.name}", Body=file.read_bytes())
    (tmp_path / "token").write_text("a web identity")
    config = "[profile keys]\naws_access_key_id = a\naws_secret_access_key = b\n"
    config += f"[profile role]\nrole_arn = {ROLE}\nsource_profile = keys\n"
    config += f"[profile web]\nrole_arn = {ROLE}\nweb_identity_token_file = {tmp_path}/token\n"
    (tmp_path / "config").write_text(config + "[profile instance]")

    with Service(lambda request: request.forward(port)) as front:
        env = {
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_PROFILE": source.split()[0],
            "AWS_ENDPOINT_URL": front.url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": front.url,
            "AWS_EC2_METADATA_DISABLED": "false",
        }
        report = load("s3://models/m", env=env).report()
    assert_shards(report, model)
    assert len(report["checked_files"]) == 2
    reads = [request for request in front.requests if request.path.startswith("/models")]
    assert {"x-amz-security-token" in request.headers for request in reads} == {source != "keys"}
    assert any(r.path.startswith("/latest") for r in front.requests) == (source == "instance")
