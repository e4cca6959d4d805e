"""Each limit of docs/limits.md, with the figure given there and under a cap on memory."""

import json
import os
import re
import struct

import pytest

from tests.support.api import fails
from tests.support.checkpoints import GIB, MIB, Tensor, split, write_file, write_layout
from tests.support.command import ROOT, devices_of, weightlift

LIMITS = {
    what: int(figure.replace(",", ""))
    for what, figure in re.findall(
        r"^\| (.+?) \| ([\d,]+) \|", (ROOT / "docs/limits.md").read_text(), re.MULTILINE
    )
}
EMPTY = '["U8",[0],[0,0]]'
INDEX = "model.safetensors.index.json"
WEIGHT = "model.layers.0.mlp.up_proj.weight"
CONFIG = '"model_type":"llama","num_hidden_layers":1,"intermediate_size":4'


def capped(memory):
    """Small stacks, since those of idle threads count too."""
    return ["prlimit", f"--data={memory}", f"--stack={MIB}"]


def planned(*args, memory=256 * MIB):
    devices = [] if "--devices" in args else ["--devices", "cpu"]
    return weightlift("plan", *args, *devices, "--json", under=capped(memory))


def write_header(path, fields, size=0):
    text = f"{{{fields}}}".ljust(size).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return path


def empties(count):
    return ",".join(f'"{i:x}":{EMPTY}' for i in range(count))


def link_ranks(file, count):
    for rank in range(1, count + 1):
        os.link(file, file.with_name(f"shard-{rank:05}-model-00001-of-00001.safetensors"))
    file.unlink()
    return file.parent


def nested(levels):
    return "[" * levels + "]" * levels


class Inputs:
    """Each method writes something of size `n`, and returns the arguments that plan it."""

    def __init__(self, folder):
        self.folder = folder
        self.file = write_file(folder / "model.safetensors", [Tensor(WEIGHT, "F32", (4, 4))])

    def header(self, fields, size=0):
        return [write_header(self.file, fields, size)]

    def index(self, fields="", size=0):
        text = f'{{{fields}"weight_map":{{"{WEIGHT}":"model.safetensors"}}}}'
        (self.folder / INDEX).write_text(text.ljust(size))
        return [self.folder]

    def config(self, fields="", size=0):
        (self.folder / "config.json").write_text(f"{{{fields}{CONFIG}}}".ljust(size))
        return [self.folder, "--layout", "tp"]

    def layout(self, rules):
        return [self.file, "--layout", write_layout(self.folder, rules)]

    def layout_text(self, text):
        (self.folder / "layout.json").write_text(text)
        return [self.file, "--layout", self.folder / "layout.json"]

    def dimensions(self, n):
        return self.header(f'"w":["U8",{[0] * n},[0,0]]')

    def stacked_dimensions(self, n):
        self.dimensions(n - 1)
        return self.layout([{"match": "w", "rename": "s", "stack": {"index": "0"}}])

    def name(self, n):
        return self.header(f'"{"n" * n}":{EMPTY}')

    def new_name(self, n):
        return self.layout([{"match": ".*", "rename": "n" * n}])

    def header_nesting(self, n):
        return self.header(
            f'"w":{{"dtype":"U8","shape":[0],"data_offsets":[0,0],"x":{nested(n - 2)}}}'
        )

    def index_nesting(self, n):
        return self.index(f'"metadata":{{"x":{nested(n - 2)}}},')

    def config_nesting(self, n):
        return self.config(f'"x":{nested(n - 1)},"brackets":"\\"{"[" * 99}",')

    def config_bytes(self, n):
        return self.config(size=n)

    def layout_bytes(self, n):
        return self.layout_text("{}".ljust(n))

    def rules(self, n):
        return self.layout(
            [{"match": rf"model\.layers\.{i}\.mlp\..*", "optional": True} for i in range(n)]
        )

    def segments(self, n):
        return self.layout([split(".*", 0, "tp", segments=[4] + [0] * (n - 1))])

    def mesh_axes(self, n):
        return [self.file, "--mesh", ",".join(f"a{i}=1" for i in range(n))]

    def optional_axes(self, n):
        return self.layout_text(json.dumps({"optional_axes": [f"a{i}" for i in range(n)]}))

    def devices_of_a_host(self, n):
        return [self.file, "--devices", f"{n}xcpu"]

    def hosts(self, n):
        return [self.file, "--hosts", str(n), "--strategy", "local"]

    def tensors(self, n):
        return self.header(empties(n))

    def header_bytes(self, n):
        return self.header(empties(1), n)

    def index_bytes(self, n):
        return self.index(size=n)


def edge(what, write, memory=256 * MIB, slow=False):
    return pytest.param(what, write, memory, id=write.__name__, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("what", "write", "memory"),
    [
        edge("dimensions of a tensor", Inputs.dimensions),
        edge("dimensions of a tensor", Inputs.stacked_dimensions),
        edge("bytes of a tensor's name", Inputs.name),
        edge("bytes of a tensor's name", Inputs.new_name),
        edge("levels of nesting in JSON", Inputs.header_nesting),
        edge("levels of nesting in JSON", Inputs.index_nesting),
        edge("levels of nesting in JSON", Inputs.config_nesting),
        edge("bytes of `config.json`", Inputs.config_bytes),
        edge("bytes of a layout", Inputs.layout_bytes),
        edge("combinations of a rule's segments", Inputs.segments),
        edge("axes", Inputs.mesh_axes),
        edge("axes", Inputs.optional_axes),
        edge("devices of a host", Inputs.devices_of_a_host),
        edge("rules", Inputs.rules, slow=True),
        edge("hosts", Inputs.hosts, slow=True),
        edge("tensors", Inputs.tensors, GIB, slow=True),
        edge("bytes of a header", Inputs.header_bytes, GIB, slow=True),
        edge("bytes of an index", Inputs.index_bytes, 2 * GIB, slow=True),
    ],
)
def test_the_limit_is_planned_and_one_more_is_refused(tmp_path, what, write, memory):
    limit, inputs = LIMITS[what], Inputs(tmp_path)
    assert devices_of(planned(*write(inputs, limit), memory=memory).report())
    error = planned(*write(inputs, limit + 1), memory=memory).refused()
    assert re.search(rf"\b{limit}\b", error.replace("100 MB", "100000000")), error


def refuses(what, units, *args, **how):
    error = planned(*args, **how).refused(f"over the limit of {LIMITS[what]} {units}")
    assert "again" not in error  # Nothing is wrong with the download.


def test_files_over_their_size_are_refused_unread(tmp_path):
    inputs = Inputs(tmp_path)
    arguments = inputs.config()
    os.truncate(tmp_path / "config.json", 100 * GIB)
    refuses("bytes of `config.json`", "bytes", *arguments)
    refuses("bytes of a layout", "bytes", inputs.file, "--layout", tmp_path / "config.json")
    (tmp_path / "config.json").rename(tmp_path / INDEX)
    refuses("bytes of an index", "bytes", tmp_path)


def test_a_million_levels_or_dimensions(tmp_path):
    inputs = Inputs(tmp_path)
    refuses("levels of nesting in JSON", "levels", *inputs.layout_text(nested(10**6)))
    refuses("levels of nesting in JSON", "levels", *inputs.config_nesting(10**6))
    refuses("levels of nesting in JSON", "levels", *inputs.header_nesting(10**6))
    refuses("dimensions of a tensor", "dimensions", *inputs.dimensions(10**6))


def test_a_large_rule(tmp_path):
    inputs, limit = Inputs(tmp_path), LIMITS["bytes of a rule"]
    planned(*inputs.layout([{"match": "w" * (limit - 6), "optional": True}])).succeeded()
    refuses("bytes of a rule", "bytes", *inputs.layout([{"match": "w" * (limit - 3)}]))


def test_short_patterns_that_compile_to_much(tmp_path):
    rules = [{"match": ".{1000}"}] * LIMITS["rules"]
    refuses("steps in all patterns", "steps", *Inputs(tmp_path).layout(rules))


def test_too_many_devices(model):
    what = "devices of a job or a mesh"
    refuses(what, "devices", model, "--hosts", LIMITS[what] // 1024 + 1, "--devices", "1024xcpu")
    refuses(what, "devices", model, "--mesh", f"a={LIMITS[what]},b=2")


def test_an_index_of_too_many_files(tmp_path):
    weight_map = {i: f"{i}.safetensors" for i in range(LIMITS["files"] + 1)}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    refuses("files", "files", tmp_path)


@pytest.mark.slow
def test_a_folder_of_too_many_files(tmp_path):
    for i in range(LIMITS["files"] + 1):
        (tmp_path / f"{i}x.safetensors").touch()
    refuses("files", "files", tmp_path)


@pytest.mark.slow
def test_an_index_of_too_many_tensors(tmp_path):
    entries = ",".join(f'"{i:x}":"f"' for i in range(LIMITS["tensors"] + 1))
    (tmp_path / INDEX).write_text(f'{{"weight_map":{{{entries}}}}}')
    refuses("tensors", "tensors", tmp_path, memory=512 * MIB)


@pytest.mark.slow
def test_the_scan_ends_once_the_headers_so_far_are_too_much(tmp_path):
    """Each folder holds several times what the cap has room for."""
    count = 50_000
    origins = json.dumps({f"{i:x}": {"saved_offsets": [0]} for i in range(count)})
    pieces = f'"__metadata__":{json.dumps({"DCP_SHARDING_INFO": origins})},{empties(count)}'
    for what, units, fields, size in [
        ("tensors", "tensors", empties(count), 2 * MIB),
        ("pieces of a sharded torch save", "pieces", pieces, 0),
        ("bytes of all headers", "bytes of headers", "", 16 * MIB),
    ]:
        (tmp_path / units).mkdir()
        folder = link_ranks(write_header(tmp_path / units / "file", fields, size), 1000)
        refuses(what, units, folder, memory=GIB)


@pytest.mark.slow
def test_the_service(empty_cluster, model):
    cluster = empty_cluster
    cluster.spawn(
        [*capped(GIB), "weightlift", "coordinator", "--listen", cluster.address]
    ).wait_for("listening on")
    api = cluster.connect()

    longest = LIMITS["characters of a model's name or a worker's id"]
    cluster.cli("load", model, "--hosts=1", "--name", "n" * (longest + 1)).refused(longest)
    with fails("RESOURCE_EXHAUSTED", LIMITS["bytes of a request"]):
        api.load("large", "x" * LIMITS["bytes of a request"], hosts=1)
    with fails("INVALID_ARGUMENT", LIMITS["hosts"]):
        api.load("wide", model, hosts=LIMITS["hosts"] + 1)
    with fails("INVALID_ARGUMENT", LIMITS["imagined devices in a plan"]):
        api.plan(model, hosts=LIMITS["imagined devices in a plan"] + 1, cpu_devices=1)

    most = LIMITS["loads and plans that are running or waiting"]
    waiting = [api.start(str(i).ljust(longest, "n"), model, hosts=1) for i in range(most)]
    assert all(next(stream).model.name for stream in waiting)
    cluster.cli("load", model, "--hosts=1").refused(f"{most} loads")
