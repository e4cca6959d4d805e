"""Files are checked against the hashes that their store gives."""

import base64
import json
import re
import zlib

import pytest

import weightlift as package
from tests.support.checkpoints import MIB, Tensor, files_of, flipped, write_folder
from tests.support.command import load, weightlift
from tests.support.gcs import Gcs
from tests.support.loopback_service import Service
from tests.support.oracle import FSDP, assert_shards

NAME = "org/model"
ADDRESS = f"hf://{NAME}"
MISMATCH = "does not match its hash"


@pytest.fixture
def folder(tmp_path):
    """Two files that each take several reads."""
    tensors = [Tensor(f"t{i}", "U8", (9, MIB)) for i in range(4)]
    return write_folder(tmp_path / "model", tensors, files=2)


def names(folder):
    return [file.name for file in files_of(folder)]


def spoil(hub, name, at=-1):
    hub.spoil = lambda path, data: flipped(data, at) if path == name else data


JOBS = {
    "alone": ([], None),
    "in little staging": (["--staging-bytes=256K"], None),
    "split over devices": (["--layout=fsdp", "--devices=3xcpu"], None),
    "local": (["--strategy=local"], 2),
    "exchange": ([], 2),
    "sharded": (["--layout=fsdp"], 2),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_flipped_byte_from_the_hub_fails_the_load(hub, folder, job):
    flags, ranks = JOBS[job]
    hub.push(NAME, folder)
    command = ["load", ADDRESS, "--json", *flags, *["--devices=cpu"] * ("devices" not in job)]
    report = weightlift(*command, ranks=ranks, env=hub.env).report()
    assert (report["checked_files"], report["unchecked_files"]) == (names(folder), [])
    assert sum(hub.sent) < 1.01 * 36 * MIB * (2 if job == "local" else 1)
    spoil(hub, names(folder)[1], 10 * MIB)
    weightlift(*command, ranks=ranks, env=hub.env).failed(names(folder)[1], MISMATCH)


def test_no_verify_loads_what_is_sent(hub, model):
    hub.push(NAME, model)
    spoil(hub, names(model)[0])
    report = load(ADDRESS, "--no-verify", env=hub.env).report()
    assert report["unchecked_files"] == names(model)
    (first := files_of(model)[0]).write_bytes(flipped(first.read_bytes()))
    assert_shards(report, model)


@pytest.mark.parametrize("by", ["address", "offline", "path"])
def test_a_cached_blob_is_checked_once_for_each_version(hub, folder, by):
    hub.push(NAME, folder)
    snapshot = hub.download(NAME)
    source = snapshot if by == "path" else ADDRESS
    env = hub.env | {"HF_HUB_OFFLINE": str(int(by == "offline"))}
    # A load of a part checks nothing, so it shows what is remembered.
    part = [source, "--select=t0"]
    report = load(*part, env=env).report()
    assert report["checked_files"] == []
    assert "weightlift verify" in report["verification"]
    assert load(source, env=env).report()["checked_files"] == names(folder)
    assert load(*part, env=env).report()["checked_files"] == names(folder)[:1]

    blob = (snapshot / names(folder)[0]).resolve()
    blob.write_bytes(flipped(blob.read_bytes()))
    for _ in range(2):
        load(source, env=env).failed(MISMATCH, f"remove {blob}")
    assert not hub.paths("resolve")


def test_hosts_that_each_read_a_part_say_so(hub, folder):
    hub.push(NAME, folder)
    report = load(hub.download(NAME), "--layout=fsdp", ranks=2, env=hub.env).report()
    assert_shards(report, folder, FSDP, {"fsdp": 2})
    assert report["unchecked_files"] == names(folder)


@pytest.mark.parametrize("cached", [False, True])
def test_verify_names_every_file_that_differs(hub, model, cached):
    hub.push(NAME, model)
    source = hub.download(NAME) if cached else ADDRESS
    assert weightlift("verify", source, env=hub.env).succeeded().stdout.count(" ok") == 2
    good, bad = names(model)
    spoil(hub, bad)
    if cached:
        (source / bad).write_bytes(flipped((source / bad).read_bytes()))
    result = weightlift("verify", source, "--json", env=hub.env)
    assert result.status == 1
    errors = {file["name"]: file["error"] for file in json.loads(result.stdout)["files"]}
    assert not errors[good]
    assert MISMATCH in errors[bad]


def test_verify_does_not_pass_what_has_no_hash(model):
    result = weightlift("verify", model)
    assert result.status == 2
    assert "no hash is known" in result.stderr
    assert load(model).report()["verification"] == ""


def test_python_checks_too(hub, folder, monkeypatch):
    hub.push(NAME, folder)
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    reports = []
    package.load(ADDRESS, framework="numpy", report=reports.append)
    assert reports[0]["checked_files"] == names(folder)
    assert reports[0]["resolved_checkpoint"].startswith(f"{ADDRESS}@")
    spoil(hub, names(folder)[0], MIB)
    with pytest.raises(OSError, match=MISMATCH):
        package.load(ADDRESS, framework="numpy")
    with pytest.raises(OSError, match=MISMATCH):
        dict(package.stream(ADDRESS, framework="numpy", prefetch=0))
    assert len(package.load(ADDRESS, framework="numpy", verify=False)) == 4


def test_the_service_commits_nothing_that_fails_and_shows_what_it_holds(cluster, hub, folder):
    commit = hub.push(NAME, folder)
    cluster.add_workers(2, allow=[f"hf://models/{NAME}"], env=hub.env)
    flags = ["--hosts=2", "--layout=fsdp", "--dtype=f16"]
    spoil(hub, names(folder)[0])
    cluster.cli("load", ADDRESS, "--name=bad", *flags).failed(MISMATCH)
    spoil(hub, None)
    cluster.cli("load", ADDRESS, "--name=good", *flags).succeeded()
    status = cluster.cli("status").succeeded().stdout
    assert re.search(rf"good .* fsdp +fsdp=2 +f16 +{ADDRESS}@{commit}", status)
    assert re.search(f"Last failed load: bad: .*{MISMATCH}", status)


def flipping(port):
    """A proxy before a server on loopback, which spoils what is read beyond the first MiB."""

    def answer(request):
        status, body, headers = request.forward(port)
        return status, flipped(body) if request.start > MIB else body, headers

    return Service(answer)


@pytest.mark.parametrize("algorithm", ["CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256"])
def test_each_checksum_of_s3(s3, large_file, algorithm):
    """MinIO refuses an upload whose checksum is not the one that it works out."""
    key, data = f"{algorithm}/model.safetensors", large_file.read_bytes()
    s3.client.put_object(Bucket=s3.BUCKET, Key=key, Body=data, ChecksumAlgorithm=algorithm)
    address = f"s3://{s3.BUCKET}/{key}"
    report = load(address, env=s3.env).report()
    assert report["checked_files"] == ["model.safetensors"]
    etag = s3.client.head_object(Bucket=s3.BUCKET, Key=key)["ETag"]
    assert report["file_versions"] == {"model.safetensors": etag}
    with flipping(s3.port) as proxy:
        env = s3.env | {"AWS_ENDPOINT_URL": proxy.url}
        load(address, env=env).failed(MISMATCH, f"{algorithm}:")


def test_a_checksum_of_parts_is_no_hash(s3, large_file):
    how = {"ChecksumAlgorithm": "SHA256"}
    s3.client.upload_file(str(large_file), s3.BUCKET, "parts/model.safetensors", how)
    report = load(f"s3://{s3.BUCKET}/parts", env=s3.env).report()
    assert_shards(report, large_file)
    assert report["unchecked_files"] == ["model.safetensors"]


def test_the_checksum_of_gcs(large_file):
    from awscrt.checksums import crc32c

    address, data = "gs://public/model.safetensors", large_file.read_bytes()
    with Gcs() as gcs:
        gcs.put(address, data, crc32c=base64.b64encode(crc32c(data).to_bytes(4)).decode())
        assert load(address, env=gcs.env).report()["checked_files"] == ["model.safetensors"]
        gcs.put(address, data, crc32c=base64.b64encode(zlib.crc32(data).to_bytes(4)).decode())
        load(address, env=gcs.env).failed(MISMATCH, "crc32c:")
