"""Names and paths with control characters or quotes stay plain text on every way out."""

import json
import os
import re
import unicodedata
import urllib.request

import pytest

from tests.support.api import fails
from tests.support.checkpoints import Tensor, split, write_file, write_layout
from tests.support.command import load, run, weightlift
from tests.support.python_package import program

BIDI = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
ODD = f"\x1b[2J\r\n\t\x7f\x85\x9b\u2028\u2029{BIDI}\"'\\é"
SHOWN = (
    r"\x1b[2J\x0d\x0a\x09\x7f\u0085\u009b\u2028\u2029"
    + BIDI.encode("unicode_escape").decode()
    + "\"'\\é"
)
TENSOR = f"t\0{ODD}"
SHOWN_TENSOR = rf"t\x00{SHOWN}"
NOT_UTF8 = os.fsdecode(b"\xff\x9b")


def plain(text):
    """`text`, which has been decoded strictly, once it has no control but the ends of lines."""
    odd = {c for c in text if unicodedata.category(c) in ("Cc", "Zl", "Zp") or c in BIDI}
    assert odd <= {"\n"}, ascii(text)
    return text


def checked(result):
    plain(result.stdout)
    for line in plain(result.stderr).splitlines():
        assert line.startswith("weightlift: ") or json.loads(line)["message"], ascii(line)
    return result


def write_odd(folder):
    """Loads with a warning that names the folder and its files."""
    write_file(folder / f"a{ODD}.safetensors", [Tensor(TENSOR, "F32", (4, 2))])
    write_file(folder / f"b{ODD}.safetensors", [Tensor("b", "F32", (4,))])
    return folder


@pytest.fixture
def odd(tmp_path):
    return write_odd(tmp_path / f"m{ODD}")


def test_inspect(odd):
    result = checked(weightlift("inspect", odd)).succeeded()
    title, row, other, *_ = result.stdout.splitlines()
    assert row.startswith(SHOWN_TENSOR)
    assert row.endswith(f"a{SHOWN}.safetensors")
    assert other.index("F32") == title.index("DTYPE")
    assert f"m{SHOWN}" in result.messages("warning")[0]

    report = checked(weightlift("inspect", odd, "--json")).report()
    assert report["tensors"][0]["name"] == TENSOR
    assert report["tensors"][0]["files"] == [report["files"][0]["name"]] == [f"a{ODD}.safetensors"]


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_load_with_its_report_log_and_trace(odd, tmp_path, ranks):
    rules = [split("t.*", 0, f"x{ODD}") | {"warn_over_bytes": 0}]
    idle = write_layout(tmp_path, [*rules, {"match": f"\\Q{ODD}"}])
    checked(load(odd, "--layout", idle)).refused(SHOWN)
    layout = write_layout(tmp_path, rules)
    trace = tmp_path / f"trace{ODD}"
    flags = ["--layout", layout, "--mesh", f"x{ODD}={ranks or 1}", "--trace", trace]
    result = checked(load(odd, *flags, "--log-format=json", ranks=ranks))
    report = result.report()
    assert report["shards"][0]["name"] == TENSOR
    assert report["mesh"] == f"x{ODD}={ranks or 1}"
    logged = [plain(json.loads(line)["message"]) for line in result.stderr.splitlines()]
    assert len(report["warnings"]) == 2
    assert all(SHOWN in warning and warning in logged for warning in report["warnings"])
    assert json.loads(plain(trace.read_text()))["traceEvents"]

    text = checked(weightlift("load", odd, "--devices=cpu", "--digest", *flags, ranks=ranks)).stdout
    assert f"  {SHOWN_TENSOR}  F32" in text
    assert f"mesh x{SHOWN}=" in text


def test_an_emitted_layout(odd, tmp_path):
    rules = [{"match": "t.*", "rename": ODD.replace("\\", "")}]
    result = weightlift("plan", odd, "--emit-layout", "--layout", write_layout(tmp_path, rules))
    assert checked(result).report()["rules"] == rules


def test_a_path_that_is_not_utf8(tmp_path):
    file = write_file(tmp_path / NOT_UTF8 / f"{NOT_UTF8}.safetensors", [Tensor("w", "U8", (1,))])
    report = checked(weightlift("inspect", file, "--json")).report()
    assert report["files"][0]["name"] == r"\xff\x9b.safetensors"
    assert checked(load(file)).report()["shards"]
    for role in (["--hosts=1"], ["--hosts=1", "--devices=cpu"]):
        result = weightlift("load", file, "--coordinator=127.0.0.1:0", *role)
        checked(result).refused(r"\xff\x9b", "UTF-8")
        there = ["env", "-C", file.parent]
        result = weightlift("load", "model", "--coordinator=127.0.0.1:0", *role, under=there)
        checked(result).refused(r"\xff\x9b/model", "UTF-8")


@pytest.mark.parametrize(
    "flag",
    ["--variant", "--layout", "--mesh", "--dtype", "--strategy", "--devices", "--name", "--x"],
)
def test_a_wrong_option(model, flag):
    result = weightlift("load", model, f"{flag}=x{ODD}{NOT_UTF8}")
    checked(result).refused(SHOWN + r"\xff\x9b")


def test_refusals_of_files(odd, tmp_path):
    layout = write_layout(tmp_path, [split(".*", 5, "tp")], f"l{ODD}")
    checked(load(odd, "--layout", layout)).refused(SHOWN_TENSOR)
    layout.write_text(json.dumps({ODD: 1}))
    assert checked(load(odd, "--layout", layout)).refused().count(SHOWN) == 2
    (odd / "config.json").write_text(json.dumps({"model_type": ODD}))
    assert checked(load(odd, "--layout", "tp")).refused().count(SHOWN) == 2
    (odd / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": ODD[:-2]}}))
    assert checked(load(odd)).refused().count(SHOWN[:-2]) == 2


@pytest.mark.slow
def test_the_service(empty_cluster, odd):
    cluster = empty_cluster
    coordinator = cluster.start_coordinator("--metrics=0")
    worker = cluster.add_worker("w", "--metrics=0", path=cluster.folder / f"s{ODD}")
    report = checked(cluster.cli("load", odd, "--hosts=1", "--digest", "--json")).report()
    assert report["shards"][0]["name"] == TENSOR
    assert re.fullmatch(r"m\w+", report["name"], re.ASCII)
    assert checked(cluster.cli("status", "--json")).report()["models"][0]["checkpoint"] == str(odd)
    assert f"m{SHOWN}" in checked(cluster.cli("status")).stdout

    with fails("NOT_FOUND", f"m{SHOWN}/gone"):
        cluster.api.load("gone", odd / "gone", hosts=1)
    with fails("INVALID_ARGUMENT", SHOWN):
        cluster.api.load(ODD, odd, hosts=1)
    for words in ["load", odd, f"--workers={ODD}"], ["unload", ODD], ["cancel", ODD]:
        checked(cluster.cli(*words)).refused(SHOWN)
    flags = ["--socket", cluster.folder / "s", "--allow", odd, "--devices=cpu"]
    checked(cluster.cli("worker", *flags, f"--worker-id={ODD}")).refused(SHOWN)

    assert SHOWN in coordinator.wait_for("/gone").log()
    for daemon in coordinator, worker:
        address = re.search(r"metrics on (\S+)", plain(daemon.log()))[1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics") as page:
            assert "weightlift_" in plain(page.read().decode())


@pytest.mark.slow
def test_a_job_of_its_own(empty_cluster, odd):
    flags = ["--hosts=1", "--devices=cpu", "--digest", "--json"]
    assert checked(empty_cluster.cli("load", odd, *flags)).report()["shards"][0]["name"] == TENSOR


@pytest.mark.slow
def test_python(odd, tmp_path):
    code = """
        import json, warnings, torch, weightlift.torch

        def error(call, *args, **options):
            try:
                call(*args, **options)
            except Exception as raised:
                return str(raised)

        path, layout = sys.argv[1:]
        with warnings.catch_warnings(record=True) as warned:
            names = list(weightlift.load(path, framework="numpy"))
            errors = [
                error(weightlift.load, path + "/gone", framework="numpy"),
                error(weightlift.plan, path, layout=layout, devices="cpu"),
                error(weightlift.attach, "m", socket=path + "/gone", framework="numpy"),
                error(weightlift.torch.load_into, {"b": torch.zeros(4)}, path),
            ]
        print(json.dumps([names, [str(warned[0].message), *errors]]))
    """
    layout = write_layout(tmp_path, [split(".*", 5, "tp")])
    names, messages = run(program(code, odd, layout)).report()
    assert names == [TENSOR, "b"]
    for message in messages:
        assert r"\x1b[2J" in plain(message.replace("\n\t", " "))
