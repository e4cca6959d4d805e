"""Saves to MinIO."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load

import weightlift
from tests.support.command import started
from tests.support.loopback_service import Service
from tests.support.python_package import program
from tests.support.saved import INDEX, assert_same
from tests.support.waiting import eventually
from weightlift.torch import save

numbers = itertools.count()


class Prefix:
    def __init__(self, s3):
        self.client, self.bucket, self.key = s3.client, s3.BUCKET, f"saved {next(numbers)}/"
        self.address = f"s3://{self.bucket}/{self.key}"

    def names(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket, Prefix=self.key)
        return [one["Key"].removeprefix(self.key) for one in listed.get("Contents", [])]

    def uploads(self):
        listed = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])
        return [one for one in listed if one["Key"].startswith(self.key)]

    def get(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=self.key + name)["Body"].read()

    def read(self):
        files = set(json.loads(self.get(INDEX))["weight_map"].values())
        assert set(self.names()) - {"notes"} == {INDEX, *files}
        return {name: one for file in files for name, one in load(self.get(file)).items()}


@pytest.fixture
def prefix(own_s3):
    return Prefix(own_s3)


@pytest.fixture
def front(s3, prefix, monkeypatch):
    with Service(lambda request: request.forward(s3.port)) as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", service.url)
        yield service


def weights(seed):
    torch.manual_seed(seed)
    return {"large": torch.randn(3 << 20), "small": torch.randn(3)}


def test_by_parts_with_the_index_last(prefix, front):
    report = save(weights(0), prefix.address, max_shard_size="1MB")
    assert_same(prefix.read(), weights(0))
    changes = [r for r in front.requests if r.method in ("PUT", "POST")]
    assert changes[-1].path.endswith(INDEX)
    assert sum("partNumber" in r.query for r in changes) == 3 + 1
    assert [file["name"] for file in report["files"]] == [
        f"model-0000{i}-of-00002.safetensors" for i in (1, 2)
    ]
    reports = []
    assert_same(weightlift.load(prefix.address, report=reports.append), weights(0))
    assert len(reports[0]["checked_files"]) == 2


def test_overwrite(s3, prefix):
    s3.put(prefix.address + "notes", b"mine")
    save(weights(0), prefix.address)
    with pytest.raises(FileExistsError):
        save(weights(1), prefix.address)
    for seed in 1, 2:
        save(weights(seed), prefix.address.removesuffix("/"), overwrite=True)
        assert_same(prefix.read(), weights(seed))
    assert prefix.get("notes") == b"mine"


SPOILT = {
    "a part": lambda r: r.query.get("partNumber") == "2",
    "the completion": lambda r: r.method == "POST" and "uploadId" in r.query,
    "the index": lambda r: r.method == "PUT" and r.path.endswith(INDEX),
}


@pytest.mark.parametrize("what", SPOILT)
def test_a_refusal_leaves_the_old_checkpoint_and_no_upload(s3, prefix, front, what):
    save(weights(0), prefix.address)
    refusal = 200 if what == "the completion" else 403, "<Error><Code>AccessDenied</Code></Error>"
    front.answer = lambda r: refusal if SPOILT[what](r) else r.forward(s3.port)
    with pytest.raises(OSError, match="AccessDenied"):
        save(weights(1), prefix.address, overwrite=True)
    assert_same(prefix.read(), weights(0))
    assert not prefix.uploads()


def test_a_part_that_is_garbled_on_the_way_is_not_stored(s3, prefix, front):
    def garble(request):
        if "partNumber" in request.query:
            request.body = request.body[::-1]
        return request.forward(s3.port)

    front.answer = garble
    with pytest.raises(OSError, match="garbled"):
        save(weights(0), prefix.address)
    assert not prefix.names()


@pytest.mark.slow
@pytest.mark.parametrize("what", ["a part", "the index"])
def test_a_killed_save_does_not_load_and_is_cleared_by_the_next(s3, prefix, front, what):
    code = """
        import torch, weightlift.torch
        weightlift.torch.save({"a": torch.ones(3 << 20)}, sys.argv[1])
    """
    front.answer = lambda r: (503, "") if SPOILT[what](r) else r.forward(s3.port)
    with started(program(code, prefix.address)) as process:
        eventually(lambda: any(map(SPOILT[what], front.requests)))
        process.popen.kill()
    front.answer = lambda r: r.forward(s3.port)
    with pytest.raises((ValueError, FileNotFoundError)):
        weightlift.load(prefix.address)
    save(weights(0), prefix.address, max_shard_size=1)
    assert_same(prefix.read(), weights(0))
    assert not prefix.uploads()
