"""`weightlift fetch` and `load --cache`, and the loads that follow them."""

import threading

import pytest
from filelock import FileLock
from huggingface_hub import scan_cache_dir

from tests.support import published
from tests.support.checkpoints import MIB, SMALL_MODEL, Tensor, files_of, flipped, write_file
from tests.support.command import TIMEOUT, load, started, weightlift
from tests.support.hub import sha256
from tests.support.loopback_service import Service
from tests.support.oracle import FSDP, assert_shards
from tests.support.waiting import eventually

NAME = "org/model"
ADDRESS = f"hf://{NAME}"


def fetch(address, env, **how):
    return weightlift("fetch", address, "--json", env=env, **how)


def fetched_bytes(result):
    return sum(int(file["fetched_bytes"]) for file in result.report()["files"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def whole_blobs(hub):
    blobs = hub.cache.glob("*/blobs/*")
    return [blob for blob in blobs if len(blob.name) == 64]


def test_huggingface_hub_takes_what_was_fetched(hub, model):
    (model / "config.json").write_text("{}")
    expected = contents(model)
    (model / "pytorch_model.bin").write_text("of no use")
    commit = hub.push(NAME, model)
    assert fetch(ADDRESS, hub.env).report()["checkpoint"] == f"{ADDRESS}@{commit}"
    snapshot = hub.download(NAME, local_files_only=True)
    assert contents(snapshot) == expected
    scan = scan_cache_dir(hub.cache)
    assert (scan.warnings, [set(repo.refs) for repo in scan.repos]) == ([], [{"main"}])
    hub.sent.clear()
    assert hub.download(NAME, ignore_patterns=["*.bin"]) == snapshot
    assert fetched_bytes(fetch(ADDRESS, hub.env)) == 0
    assert_shards(load(ADDRESS, env=hub.env | {"HF_HUB_OFFLINE": "1"}).report(), model)
    assert not hub.sent


def test_nothing_is_fetched_that_huggingface_hub_or_another_commit_has_left(hub, model):
    hub.push(NAME, model)
    hub.download(NAME)
    (model / "README.md").write_text("new")
    commit = hub.push(NAME, model)
    assert fetched_bytes(fetch(ADDRESS, hub.env)) == 0
    assert not hub.paths("resolve")
    snapshot = hub.download(NAME, local_files_only=True)
    assert snapshot.name == commit
    assert_shards(load(snapshot).report(), model)


@pytest.mark.slow
def test_a_published_model(tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path)}
    files = fetch(f"hf://{published.MINILM}", env).report()["files"]
    assert all(file["hash"] for file in files)
    report = load(f"hf://{published.MINILM}", env=env | {"HF_HUB_OFFLINE": "1"}).report()
    assert_shards(report, published.download(published.MINILM))
    assert report["checked_files"] == ["model.safetensors"]


def test_a_spoilt_download_is_not_kept(hub, tmp_path, large_file):
    hub.push(NAME, tmp_path)
    hub.spoil = lambda path, data: flipped(data)
    fetch(ADDRESS, hub.env).failed("does not match its hash")
    assert not [*hub.cache.glob("*/refs/*")]
    load(ADDRESS, "--cache", env=hub.env).failed("does not match its hash")
    assert load(ADDRESS, "--cache", "--no-verify", env=hub.env).messages("warning")
    assert not [*hub.cache.glob("*/blobs/*")]


def killed_halfway(hub):
    """The partial file of a fetch that was killed while the CDN held back the end of a file."""
    release = threading.Event()
    hub.before_range = lambda start: start < 24 * MIB or release.wait(TIMEOUT)
    with started(["weightlift", "fetch", ADDRESS], hub.env) as process:
        eventually(lambda: sum(p.stat().st_size for p in hub.cache.glob("*/blobs/*")) == 24 * MIB)
        process.popen.kill()
    release.set()
    assert not whole_blobs(hub)
    (partial,) = hub.cache.glob("*/blobs/*")
    return partial


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_killed_fetch_is_resumed(hub, tmp_path, large_file, spoilt):
    hub.push(NAME, tmp_path)
    partial, size = killed_halfway(hub), large_file.stat().st_size
    load(ADDRESS, env=hub.env | {"HF_HUB_OFFLINE": "1"}).refused("HF_HUB_OFFLINE")
    if spoilt:
        partial.write_bytes(flipped(partial.read_bytes()))
    assert fetched_bytes(fetch(ADDRESS, hub.env)) == size - 24 * MIB + size * spoilt
    assert [blob.read_bytes() for blob in hub.cache.glob("*/blobs/*")] == [large_file.read_bytes()]


def test_a_full_disk_fails_a_fetch_and_not_a_load(hub, tmp_path, large_file):
    hub.push(NAME, tmp_path)
    # To the writer, a limit on a file's size is a disk that fills.
    small = ["sh", "-c", 'trap "" XFSZ && ulimit -f 20000 && exec "$@"', "sh"]
    result = fetch(ADDRESS, hub.env, under=small)
    assert result.status != 0
    assert "cannot write" in result.stderr
    result = load(ADDRESS, "--cache", env=hub.env, under=small)
    assert_shards(result.report(), large_file)
    assert "cannot write" in result.messages("warning")[0]
    assert not [*hub.cache.glob("*/blobs/*")]


def test_two_at_once_fetch_once(hub, tmp_path, large_file):
    hub.push(NAME, tmp_path)
    command = ["weightlift", "fetch", ADDRESS, "--json"]
    with started(command, hub.env) as first, started(command, hub.env) as second:
        total = fetched_bytes(first.finish()) + fetched_bytes(second.finish())
    assert total == large_file.stat().st_size
    assert [blob.read_bytes() for blob in whole_blobs(hub)] == [large_file.read_bytes()]


def test_the_lock_of_huggingface_hub_is_waited_for(hub, tmp_path):
    file = write_file(tmp_path / "model.safetensors", SMALL_MODEL)
    hub.push(NAME, tmp_path)
    lock = FileLock(hub.cache / f".locks/models--org--model/{sha256(file.read_bytes())}.lock")
    with lock, started(["weightlift", "fetch", ADDRESS], hub.env) as process:
        assert b"waiting for another process" in process.popen.stderr.readline()
        assert_shards(load(ADDRESS, "--cache", env=hub.env).report(), file)
        assert not whole_blobs(hub)
        lock.release()
        process.finish().succeeded()
    assert len(whole_blobs(hub)) == 1


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_load_fills_the_cache_on_the_way(hub, tmp_path, large_file, ranks):
    large_file = large_file.rename(tmp_path / "model.safetensors")
    hub.push(NAME, tmp_path)
    result = load(ADDRESS, "--cache", "--layout=fsdp", ranks=ranks, env=hub.env)
    assert_shards(result.report(), large_file, FSDP, {"fsdp": ranks or 1})
    assert not result.messages("warning")
    assert sum(hub.sent) < 1.01 * large_file.stat().st_size
    hub.sent.clear()
    assert_shards(load(ADDRESS, env=hub.env).report(), large_file)
    assert_shards(load(ADDRESS, env=hub.env | {"HF_HUB_OFFLINE": "1"}).report(), large_file)
    assert not hub.sent


def test_a_load_keeps_the_index_too_and_leaves_a_cached_branch_alone(hub, model, tuned):
    for folder in model, tuned:
        hub.push(NAME, folder)
        assert_shards(load(ADDRESS, "--cache", env=hub.env).report(), folder)
        assert contents(hub.download(NAME, local_files_only=True)) == contents(model)
    assert fetched_bytes(fetch(ADDRESS, hub.env)) == 0
    assert contents(hub.download(NAME, local_files_only=True)) == contents(tuned)


@pytest.fixture
def front(s3, tmp_path):
    """Stands before the S3 server. Its `env` also names an empty cache."""
    with Service(lambda request: request.forward(s3.port)) as service:
        service.cache = tmp_path / "downloads"
        service.env = s3.env | {
            "AWS_ENDPOINT_URL": service.url,
            "WEIGHTLIFT_DOWNLOADS": str(service.cache),
        }
        yield service


def ranges_of(front, action):
    """How many ranges of weights `action` asks the server for."""
    front.requests.clear()
    action()
    return sum(r.start >= 0 and r.path.endswith(".safetensors") for r in front.requests)


@pytest.mark.parametrize("by", ["fetch", "load"])
def test_an_object_is_cached_by_its_version(s3, front, model, tuned, by):
    address = s3.upload(model)
    (
        fetch(address, front.env) if by == "fetch" else load(address, "--cache", env=front.env)
    ).report()
    assert not ranges_of(front, lambda: assert_shards(load(address, env=front.env).report(), model))
    assert all(folder.stat().st_mode & 0o077 == 0 for folder in front.cache.iterdir())
    load(address, env=front.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}).refused("does not accept")

    new = files_of(tuned)[0]
    s3.put(f"{address}/{new.name}", new.read_bytes())
    (model / new.name).write_bytes(new.read_bytes())
    assert_shards(load(address, env=front.env).report(), model)
    assert_shards(
        load(address, "--layout=fsdp", ranks=2, env=front.env).report(), model, FSDP, {"fsdp": 2}
    )


def test_a_copy_from_a_web_server_is_checked_against_what_was_fetched(nginx, tmp_path, large_file):
    address, env = nginx.serve(large_file), {"WEIGHTLIFT_DOWNLOADS": str(tmp_path / "downloads")}
    fetch(address, env).succeeded()
    (copy,) = (tmp_path / "downloads").glob("*/crc*")
    copy.write_bytes(flipped(copy.read_bytes()))
    load(address, env=env).failed(f"remove {copy}")
    copy.unlink()
    assert_shards(load(address, env=env).report(), large_file)


def test_the_versions_used_longest_ago_make_room(s3, front, tmp_path):
    env = front.env | {"WEIGHTLIFT_DOWNLOADS_LIMIT": "2.5M"}
    a, b, c, large = (
        s3.upload(write_file(tmp_path / f"{i}.safetensors", [Tensor("t", "U8", (size, MIB))]))
        for i, size in enumerate([1, 1, 1, 3])
    )
    front.cache.mkdir()
    (front.cache / "mine").write_text("not the cache's")
    for address in a, b, a, c:
        fetch(address, env).succeeded()
    fetch(large, env).refused("WEIGHTLIFT_DOWNLOADS_LIMIT")
    assert "WEIGHTLIFT_DOWNLOADS_LIMIT" in load(large, "--cache", env=env).messages("warning")[0]
    missing = [one for one in (a, b, c) if ranges_of(front, load_of(one, env))]
    assert missing == [b]
    assert (front.cache / "mine").exists()


def load_of(address, env):
    return lambda: load(address, env=env).succeeded()


def test_a_path_cannot_be_fetched(model):
    fetch(model, {}).refused("only an address")
