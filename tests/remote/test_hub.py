"""hf:// addresses: one model on the Hub, and all else on a stand-in."""

import configparser
import itertools
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import conformance, published
from tests.support.checkpoints import SMALL_MODEL, Tensor, write_file, write_folder
from tests.support.command import load, plan, run
from tests.support.families import write_model
from tests.support.hub import OTHER_TOKEN, TOKEN
from tests.support.oracle import FSDP, REPLICATE, assert_shards

NAME = "org/model"
ADDRESS = f"hf://{NAME}"
FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))


def forget_listing(snapshot):
    """As in the caches of older versions of huggingface_hub."""
    shutil.rmtree(snapshot.parents[1] / "trees")


def offline(hub):
    return hub.env | {"HF_HUB_OFFLINE": "1"}


def test_a_model_from_the_hub(tmp_path):
    address, reference = f"hf://{published.MINILM}", published.download(published.MINILM)
    fetched = load(address, env={"HF_HUB_CACHE": str(tmp_path)}).report()
    assert_shards(fetched, reference)
    assert not [*tmp_path.iterdir()]
    assert load(address, env={"HF_HUB_OFFLINE": "1"}).report()["shards"] == fetched["shards"]


@pytest.mark.parametrize("cached", ["nothing", "all", "all but other weights"])
def test_conformance(hub, tmp_path, cached):
    conformance.write_fixture(tmp_path / "repository/files")
    (tmp_path / "repository/other.safetensors").write_text("other")
    commit = hub.push(NAME, tmp_path / "repository")
    if cached != "nothing":
        hub.download(NAME, allow_patterns=["*" if cached == "all" else "files/*"])
    conformance.check(f"{ADDRESS}@{commit}/files", hub.env)
    assert bool(hub.paths("resolve")) == (cached == "nothing")


def test_revisions_and_paths(hub, model, tuned, tmp_path):
    commit = hub.push(NAME, model)
    hub.push(NAME, tuned, "refs/pr/1")
    hub.push(NAME, tmp_path, "my/branch")
    hub.push("lone", tuned)
    hub.renamed["old"] = NAME
    for address, expected in [
        (ADDRESS, model),
        (f"{ADDRESS}@{commit}/", model),
        (f"{ADDRESS}@refs/pr/1/model.safetensors.index.json", tuned),
        (f"{ADDRESS}@my%2Fbranch/tuned", tuned),
        (f"{ADDRESS}/{FIRST}", model / FIRST),
        (f"hf://models/{NAME}", model),
        ("hf://lone", tuned),
        ("hf://old", model),
    ]:
        assert_shards(load(address, env=hub.env).report(), expected)


def test_the_report_gives_a_commit_that_repeats_the_load(hub, model, tuned):
    hub.commit_digits = 64
    commit = hub.push(NAME, model)
    resolved = load(ADDRESS, env=hub.env).report()["resolved_checkpoint"]
    assert resolved == f"{ADDRESS}@{commit}"
    hub.push(NAME, tuned)
    assert_shards(load(resolved, env=hub.env).report(), model)


def test_variables_in_the_settings_are_expanded(hub, model):
    hub.push(NAME, model)
    hub.download(NAME)
    env = offline(hub) | {"SCRATCH": str(hub.cache.parent), "HF_HUB_CACHE": "${SCRATCH}/hub"}
    assert_shards(load(ADDRESS, env=env).report(), model)


@pytest.mark.parametrize("layout", ["replicate", "fsdp"])
def test_a_job_resolves_each_file_for_its_header_and_for_one_reader(hub, tmp_path, layout):
    tensors = [Tensor(f"t{i}", "U8", (4, 512 << 10)) for i in range(8)]
    hub.push(NAME, folder := write_folder(tmp_path / "model", tensors, files=8))
    report = load(ADDRESS, f"--layout={layout}", ranks=4, env=hub.env).report()
    assert_shards(report, folder, FSDP if layout == "fsdp" else REPLICATE, {layout: 4})
    # A slow reader may be relieved of part of a file.
    assert len([p for p in hub.paths("resolve") if p.endswith(".safetensors")]) <= 2 * 8 + 4


def log_in(hub, refresh_token):
    """As from a browser, long ago. Returns the file of stored tokens."""
    token = Path(hub.env["HF_TOKEN_PATH"])
    token.write_text("hf_expired")
    stored = configparser.ConfigParser()
    stored["a"] = stored["z"] = {"hf_token": OTHER_TOKEN}
    stored["login"] = {"hf_token": "hf_expired", "refresh_token": refresh_token, "expires_at": "1"}
    stored["last"] = stored["a"]
    with token.with_name("stored_tokens").open("w") as file:
        stored.write(file)
    return Path(file.name)


def test_an_expired_login_is_renewed_once_for_all(hub, model):
    hub.push(NAME, model, access="private")
    path = log_in(hub, "good")
    assert_shards(load(ADDRESS, ranks=3, env=hub.env).report(), model, mesh={"replicate": 3})
    assert len(hub.renewals) == 1
    stored = configparser.ConfigParser()
    stored.read(path)
    assert {name: stored[name]["hf_token"] for name in stored.sections()} == {
        "login": TOKEN,
        **dict.fromkeys(["a", "z", "last"], OTHER_TOKEN),
    }
    assert stored["login"]["refresh_token"] == "next"
    assert {path.stat().st_mode & 0o777, path.with_name("token").stat().st_mode & 0o777} == {0o600}
    code = "import huggingface_hub; print(huggingface_hub.get_token())"
    assert run([sys.executable, "-c", code], hub.env).stdout.strip() == TOKEN
    assert len(hub.renewals) == 1


def test_a_login_that_cannot_be_renewed_is_left_as_it_is(hub, model):
    hub.push(NAME, model, access="private")
    before = (path := log_in(hub, "revoked")).read_text()
    plan(ADDRESS, env=hub.env).refused("expired", "hf auth login")
    assert path.read_text() == before


def test_a_branch_that_moves_in_mid_job(hub, model, tuned):
    old, new = hub.push(NAME, model), hub.push(NAME, tuned, "next")
    refs = hub.repositories[NAME].refs
    hub.before = lambda kind: kind == "revision" or refs.update(main=new)
    report = load(ADDRESS, "--layout=fsdp", "--strategy=local", ranks=3, env=hub.env).report()
    assert refs["main"] == new
    assert_shards(report, model, FSDP, {"fsdp": 3})
    assert len(hub.paths("revision")) == 1
    assert len(hub.paths("tree")) <= 3
    assert all(old in path for path in hub.paths("tree", "resolve"))


def test_a_worker_resolves_the_branch_for_each_load(cluster, hub, model, tuned):
    cluster.add_workers(1, allow=["hf://org"], env=hub.env)
    for name, folder in ("first", model), ("second", tuned):
        hub.push(NAME, folder)
        flags = ["--name", name, "--hosts=1", "--digest", "--json"]
        assert_shards(cluster.cli("load", ADDRESS, *flags).report(), folder)


def test_expired_redirects_are_renewed(hub, tmp_path, large_file):
    hub.push(NAME, tmp_path)
    at_cdn = itertools.count()

    def expire_after_the_header_and_in_mid_load(kind):
        if kind == "cdn" and next(at_cdn) in (1, 5):
            hub.expire_redirects()

    hub.before = expire_after_the_header_and_in_mid_load
    assert_shards(load(ADDRESS, env=hub.env).report(), large_file)
    assert hub.paths("expired")


@pytest.mark.parametrize("name", [NAME, "org/old"])
@pytest.mark.parametrize("scheme", ["hf", "http"])
@pytest.mark.slow
def test_ranges_share_a_link_that_is_bound_to_none(hub, tmp_path, large_file, scheme, name):
    hub.push(NAME, tmp_path)
    hub.renamed["org/old"] = NAME
    web = f"{hub.endpoint}/{name}/resolve/main/{large_file.name}"
    assert_shards(load(f"hf://{name}" if scheme == "hf" else web, env=hub.env).report(), large_file)
    assert not hub.paths("other range")
    assert len(hub.paths("cdn")) > 8
    if name == NAME:  # After a rename, the first ranges each follow the second redirect.
        assert len(hub.paths("resolve")) <= 8


@pytest.mark.slow
def test_a_hub_that_does_not_redirect(hub, tmp_path, large_file):
    hub.push(NAME, tmp_path)
    hub.redirects = lambda _: False
    assert_shards(load(ADDRESS, env=hub.env).report(), large_file)
    assert not hub.paths("cdn")


@pytest.mark.slow
def test_a_rate_limit_that_lasts_names_its_cures(hub, tmp_path, large_file):
    hub.push(NAME, tmp_path)
    hub.limited = ["resolve"]
    plan(ADDRESS, env=hub.env).failed("HTTP 429", "HF_TOKEN", "weightlift fetch")


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
def test_the_token_goes_to_the_hub_alone(hub, model, tmp_path, source):
    hub.push(NAME, model, access="private")
    hub.page_size, hub.paging_origin = 1, hub.cdn
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    env = {"HF_TOKEN_PATH": str(tmp_path / "token")} if source == "file" else {source: TOKEN}
    result = load(ADDRESS, env=hub.env | env)
    assert_shards(result.report(), model)
    assert TOKEN not in result.stdout + result.stderr
    assert {(seen.kind, seen.authorization) for seen in hub.seen} == {
        ("cdn", None),
        *((kind, f"Bearer {TOKEN}") for kind in ("revision", "tree", "resolve")),
    }


def test_listings_are_paged(hub, tmp_path):
    hub.push(NAME, write_folder(tmp_path / "five", SMALL_MODEL, files=5))
    hub.page_size = 2
    assert_shards(load(ADDRESS, env=hub.env).report(), tmp_path / "five")
    assert len(hub.paths("tree")) == 3


@pytest.mark.slow
def test_the_layout_tp_reads_the_config(hub, tmp_path):
    hub.push(NAME, write_model(tmp_path))
    expected = load(tmp_path, "--layout=tp", devices="2xcpu").report()["shards"]
    assert load(ADDRESS, "--layout=tp", ranks=2, env=hub.env).report()["shards"] == expected
    hub.download(NAME, allow_patterns=["*.safetensors"])
    assert load(ADDRESS, "--layout=tp", ranks=2, env=hub.env).report()["shards"] == expected
    assert {Path(path).name for path in hub.paths("resolve")} == {"config.json"}


@pytest.mark.parametrize(
    ("access", "address", "token", "mentions"),
    [
        ("public", "hf://org/other", "", ["no model 'org/other'"]),
        ("public", "hf://org/other", TOKEN, ["no model 'org/other'"]),
        ("public", f"{ADDRESS}@v9", "", ["no revision 'v9'"]),
        ("public", f"{ADDRESS}@{'0' * 40}", "", ["no revision"]),
        ("public", f"{ADDRESS}/other.safetensors", "", ["other.safetensors", "no such file"]),
        ("public", ADDRESS, "hf_revoked", ["rejected the token in HF_TOKEN"]),
        ("public", ADDRESS, "hf_two\nlines", ["token in HF_TOKEN has"]),
        ("private", ADDRESS, "", ["private", "needs a token"]),
        ("private", ADDRESS, OTHER_TOKEN, ["private", "has no access"]),
        ("gated", ADDRESS, "", ["gated", "no token", "HF_TOKEN"]),
        ("gated", ADDRESS, OTHER_TOKEN, ["gated", "not been granted"]),
        ("disabled", ADDRESS, "", ["disabled"]),
        ("forbidden", ADDRESS, OTHER_TOKEN, ["no permission"]),
    ],
)
def test_each_refusal_names_its_cause(hub, model, access, address, token, mentions):
    hub.push(NAME, model, access=access)
    result = plan(address, env=hub.env | {"HF_TOKEN": token})
    result.refused("hf://org/", *mentions)
    assert "hf_" not in result.stderr


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_complete_cache_needs_no_hub(hub, model, has_listing):
    (model / "pytorch_model.bin").write_text("not fetched")
    hub.push(NAME, model, "refs/pr/1")
    snapshot = hub.download(NAME, revision="refs/pr/1", ignore_patterns=["*.bin"])
    if not has_listing:
        forget_listing(snapshot)
    assert_shards(load(f"{ADDRESS}@refs/pr/1", env=offline(hub)).report(), model)
    assert not hub.seen
    assert_shards(load(f"{ADDRESS}@refs/pr/1", env=hub.env).report(), model)
    assert [seen.kind for seen in hub.seen] == ["revision"] + ["tree"] * (not has_listing)


@pytest.mark.slow
def test_other_weights_need_not_be_cached(hub, model):
    hub.push(NAME, write_file(model / "consolidated.safetensors", SMALL_MODEL, seed=7).parent)
    (model / "consolidated.safetensors").unlink()
    hub.download(NAME, allow_patterns=["model*"])
    for env in hub.env, offline(hub):
        report = load(ADDRESS, "--layout=fsdp", ranks=2, env=env).report()
        assert_shards(report, model, FSDP, {"fsdp": 2})
    assert not hub.paths("resolve")


def test_the_cache_of_an_older_commit_serves_only_offline(hub, model, tuned):
    hub.push(NAME, model)
    hub.download(NAME)
    hub.push(NAME, tuned)
    assert_shards(load(ADDRESS, env=hub.env).report(), tuned)
    assert_shards(load(ADDRESS, env=offline(hub)).report(), model)


DAMAGE = {
    "missing": lambda link: (link.resolve().unlink(), link.unlink()),
    "dangling": lambda link: link.resolve().unlink(),
    "truncated": lambda link: link.write_bytes(link.read_bytes()[:-1]),
}


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_what_the_cache_lacks_is_fetched_or_refused(hub, model, damage, has_listing):
    hub.push(NAME, model)
    snapshot = hub.download(NAME)
    DAMAGE[damage](snapshot / SECOND)
    if not has_listing:
        forget_listing(snapshot)
    load(ADDRESS, env=offline(hub)).refused(SECOND)
    assert not hub.seen
    assert_shards(load(ADDRESS, env=hub.env).report(), model)
    assert {Path(path).name for path in hub.paths("resolve")} == {SECOND}


def test_a_blob_that_has_lost_its_link_is_used(hub, model):
    hub.push(NAME, model)
    (hub.download(NAME) / SECOND).unlink()
    assert_shards(load(ADDRESS, env=offline(hub)).report(), model)


def test_offline_with_part_of_a_folder_that_has_no_index(hub, tmp_path):
    text = write_file(tmp_path / "parts/text.safetensors", SMALL_MODEL[:2])
    write_file(tmp_path / "parts/vision.safetensors", SMALL_MODEL[2:])
    hub.push(NAME, text.parent)
    snapshot = hub.download(NAME, allow_patterns=[text.name])
    load(ADDRESS, env=offline(hub)).refused("vision.safetensors", "HF_HUB_OFFLINE")
    forget_listing(snapshot)
    load(ADDRESS, env=offline(hub)).refused("all weights", "HF_HUB_OFFLINE")
    assert_shards(load(f"{ADDRESS}/{text.name}", env=offline(hub)).report(), text)


def test_offline_and_not_cached(hub, model):
    commit = hub.push(NAME, model)
    for address in ADDRESS, f"{ADDRESS}@{commit}":
        load(address, env=offline(hub)).refused(address, hub.cache, "HF_HUB_OFFLINE")
    assert not hub.seen


@pytest.mark.slow
def test_a_worker_allowed_the_address_may_use_its_cache(cluster, hub, model):
    hub.push(NAME, model)
    hub.download(NAME)
    cluster.add_workers(2, allow=[ADDRESS], env=hub.env)
    reports = [
        cluster.cli("load", ADDRESS, f"--name={n}", f"--workers={n}", "--digest", "--json").report()
        for n in ("node0", "node1")
    ]
    for report in reports:
        assert_shards(report, model)
    assert not hub.paths("resolve")
