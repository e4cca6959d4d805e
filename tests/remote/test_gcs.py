"""gs:// addresses, against a stand-in."""

import pytest

from tests.support import checkpoints, conformance
from tests.support.checkpoints import MIB
from tests.support.command import load, plan
from tests.support.gcs import Gcs
from tests.support.oracle import assert_shards

INDEX = "model.safetensors.index.json"


@pytest.fixture
def gcs():
    with Gcs() as service:
        yield service


def test_conformance(gcs, tmp_path):
    conformance.check(gcs.upload(conformance.write_fixture(tmp_path / "suite")), gcs.env)


def test_loads_a_folder_an_index_and_a_file(gcs, model):
    address, file = gcs.upload(model), checkpoints.files_of(model)[0]
    for rest, source in ("", model), ("/", model), (f"/{INDEX}", model), (f"/{file.name}", file):
        assert_shards(load(address + rest, env=gcs.env).report(), source)


def test_takes_gclouds_endpoint(gcs, model):
    env = {"CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{gcs.url}/storage/v1/"}
    assert_shards(load(gcs.upload(model), env=env).report(), model)


def test_pages_through_awkward_names_and_folder_markers(gcs, model):
    folder = "gs://public/a b+c%2F?&=#é"
    gcs.put(folder, b"")
    gcs.put(f"{folder}/", b"")
    for number in range(5):
        gcs.put(f"{folder}/a{number}/log", b"text")
    for file in checkpoints.files_of(model):
        gcs.put(f"{folder}/{file.name}", file.read_bytes())
    gcs.page_size = 2
    assert_shards(load(folder, env=gcs.env).report(), model)
    assert len({request.query.get("pageToken") for request in gcs.requests}) > 3


def test_a_file_in_a_huge_bucket_costs_few_pages(gcs, model):
    file = checkpoints.files_of(model)[0]
    for number in range(20_000):
        gcs.put(f"gs://public/{number}", b"")
    gcs.put("gs://public/model.safetensors", file.read_bytes())
    plan("gs://public/model.safetensors", env=gcs.env).succeeded()
    assert 0 < sum("delimiter" in request.query for request in gcs.requests) <= 5


def test_a_listing_that_never_ends_is_given_up(gcs):
    def page(request):
        if "delimiter" not in request.query:
            return 404, {}
        return 200, {"items": [{"name": "m/a"}], "nextPageToken": "again"}

    gcs.answer = page
    plan("gs://public/m", env=gcs.env).failed("gs://public/m", "does not end")


def test_needs_no_right_to_list_but_for_a_folder(gcs, model):
    address, gcs.may_list = gcs.upload(model), False
    assert_shards(load(f"{address}/{INDEX}", env=gcs.env).report(), model)
    load(address, env=gcs.env).refused(address, "no permission to list", "its index")


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("gs://public/absent", "no such object"),
        ("gs://absent/model", "no bucket 'absent'"),
        ("gs://private/model", "no credentials were found"),
        ("gs://a?b/model", "does not name a bucket"),
        ("gs://public/../private/model", "'..'"),
        ("gs://public/packed.safetensors", "Content-Encoding 'gzip'"),
    ],
)
def test_each_cause_has_its_message(gcs, address, cause):
    gcs.put("gs://public/packed.safetensors", b"\x1f\x8b" * 20, contentEncoding="gzip")
    load(address, env=gcs.env).refused(address, cause)


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_a_change_in_mid_load_fails_it(gcs, large_file, change):
    address, data = gcs.upload(large_file), large_file.read_bytes()

    def interfere(request):
        if request.start > 16 * MIB:
            gcs.put(address, data) if change == "replaced" else gcs.buckets["public"].clear()

    gcs.before_read = interfere
    load(address, env=gcs.env).failed(address, change)
