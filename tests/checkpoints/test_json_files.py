"""An index, a config and a layout file take the same encodings, and place a mistake alike."""

import json
import struct

import pytest

from tests.support.checkpoints import split, write_file
from tests.support.command import plan
from tests.support.families import LLAMA, llama_tensors, write_config

# Characters of two, three and four bytes in UTF-8. The last is two units in UTF-16.
WORD = "é€😀"
WEIGHTS = f"{WORD}.safetensors"
TENSORS = llama_tensors()
DOCUMENTS = {
    "model.safetensors.index.json": {"weight_map": {tensor.name: WEIGHTS for tensor in TENSORS}},
    "config.json": LLAMA | {"transformers_weights": WEIGHTS},
    "layout.json": {"rules": [split(f"{WORD}|lm_head.weight", 0, "tp")]},
}
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
MISTAKES = {
    "missing comma": '{\n "a": "é😀" "b": "c"\n}',
    "comment": '{\n "a": "b", // mine\n "c": "d"\n}',
    "single quotes": "{\n \"a\": 'b'\n}",
    "truncated": '{\n "a": "b",\n "é": ',
    "newline in a string": '{\n "a": "é\nb"\n}',
    "lone backslash": '{\n "a": "é\\.b"\n}',
    "text after the end": '{\n "a": "b"\n}} ',
    "trailing comma": '{\n "a": "é😀",}',
}


@pytest.fixture(params=DOCUMENTS)
def file(request, tmp_path):
    """Where to write one kind of JSON file, in a folder with weights."""
    write_file(tmp_path / WEIGHTS, TENSORS)
    write_config(tmp_path, LLAMA)
    return tmp_path / request.param


def plan_with(file, contents):
    file.write_bytes(contents)
    return plan(
        file.parent, "--layout", file if file.name == "layout.json" else "tp", devices="2xcpu"
    )


def text_of(file):
    return json.dumps(DOCUMENTS[file.name], ensure_ascii=False, indent=1).replace("\n", "\r\n")


def place_of_mistake(text):
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads(text)
    error = caught.value
    # From 3.13 on, Python points at a trailing comma, and not at the bracket after it.
    column = error.colno + ("trailing comma" in error.msg)
    return f"not valid JSON at line {error.lineno}, column {column}:"


def as_member(name, mistake):
    """`mistake` in a place that the reader of every kind of file must look at."""
    return f'{{"{name}":\n{mistake}' + ("" if mistake.endswith(": ") else "}")


def test_each_encoding_gives_the_same_plan(file):
    def outcome(contents):
        report = plan_with(file, contents).report()
        return [host["devices"] for host in report["hosts"]], report["checkpoint_bytes"]

    expected = outcome(text_of(file).encode())
    assert int(expected[1]) == sum(tensor.size for tensor in TENSORS)
    for encoding in MARKED:
        assert outcome(f"\ufeff{text_of(file)}".encode(encoding)) == expected, encoding


def test_bad_encodings_are_named(file):
    text = text_of(file)
    plan_with(file, text.encode("utf-16")[:-1]).refused(file, "not valid UTF-16")
    plan_with(file, text.encode("utf-32") + b"xxxx").refused(file, "not valid UTF-32")
    plan_with(file, text.encode("latin-1", "replace")).refused(file, "not UTF-8")


def test_utf16_needs_its_byte_order_mark(tmp_path):
    write_file(tmp_path / "model.safetensors", TENSORS)
    for name in "config.json", "layout.json", "model.safetensors.index.json":
        file = tmp_path / name
        plan_with(file, text_of(file).encode("utf-16-le")).refused(file, "byte order mark")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_mistake_is_where_python_finds_it(file, encoding):
    key = "transformers_weights" if file.name == "config.json" else "weight_map"
    for mistake in MISTAKES.values():
        text = as_member(key, mistake)
        plan_with(file, text.encode(encoding)).refused(file, place_of_mistake(text))


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_header_is_where_python_finds_it(tmp_path, mistake):
    text = as_member("__metadata__", MISTAKES[mistake])
    file = tmp_path / "model.safetensors"
    file.write_bytes(struct.pack("<Q", len(text.encode())) + text.encode())
    plan(file).refused(file, place_of_mistake(text))
