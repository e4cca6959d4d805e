"""The public surface as it is now, a fact to a line.

To add what is new to the frozen list: ./run exec python -m tests.compatibility.surface
"""

import inspect
import re
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from tests.support.command import ROOT, run, weightlift

FROZEN = Path(__file__).with_name("surface.txt")


def flags():
    """From the help, where a flag that takes a value is followed by a word in capitals."""
    commands = weightlift("--help").succeeded().stdout.partition("SUBCOMMANDS:")[2]
    for command in [[], *([name] for name in re.findall(r"^  (\w+)", commands, re.MULTILINE))]:
        text = weightlift(*command, "--help").succeeded().stdout
        for flag, value in re.findall(r"^ {2,10}(?:-\w, +)?(--[\w-]+)( [A-Z]+\b)?", text, re.M):
            yield " ".join(["weightlift", *command, flag + (" VALUE" if value else "")])


def protos():
    with tempfile.NamedTemporaryFile() as out:
        sources = sorted((ROOT / "proto/weightlift/v1").glob("*.proto"))
        options = [f"-I{ROOT / 'proto'}", f"--descriptor_set_out={out.name}"]
        run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources]).succeeded()
        files = FileDescriptorSet.FromString(Path(out.name).read_bytes()).file
    for file in files:
        yield from (f"message {file.package}.{m.name} in {file.name}" for m in file.message_type)
        yield from _contents(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for call in service.method:
                request = "stream " * call.client_streaming + call.input_type[1:]
                response = "stream " * call.server_streaming + call.output_type[1:]
                yield f"rpc {file.package}.{service.name}.{call.name} ({request}) {response}"


def _contents(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"enum {scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"field {name}.{field.name} = {field.number} {kind}"
        yield from _contents(name, message.nested_type, message.enum_type)


def python():
    import weightlift.jax
    import weightlift.torch

    for module in (weightlift, weightlift.torch, weightlift.jax):
        for name in module.__all__:
            yield from _members(f"{module.__name__}.{name}", getattr(module, name))


def _members(name, value):
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    elif not inspect.isclass(value):
        yield f"attribute {name}"
    else:
        fields = getattr(value, "_fields", ())
        yield from (f"attribute {name}.{field} at {i}" for i, field in enumerate(fields))
        declared = set(inspect.get_annotations(value)) - set(fields)
        yield from (f"attribute {name}.{key}" for key in declared if not key.startswith("_"))
        if name == "weightlift.Client":  # The other classes are results, which users do not make.
            yield from _parameters(f"{name}.__init__", value.__init__)
        for key, member in vars(value).items():
            if not key.startswith("_") and key not in fields:
                yield from _members(f"{name}.{key}", member)


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    # In one fact, so that another parameter with no default breaks it.
    required = [p.name for p in parameters if p.default is p.empty]
    yield f"def {name} needs ({', '.join(required)})"
    for i, parameter in enumerate(parameters):
        default = "" if parameter.name in required else f"={parameter.default!r}"
        place = "by keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"at {i}"
        place = "as other keywords" if parameter.kind == parameter.VAR_KEYWORD else place
        yield f"def {name} takes {parameter.name}{default} {place}"


def frozen():
    return FROZEN.read_text().splitlines()


def current():
    return [*flags(), *protos(), *python()]


if __name__ == "__main__":
    FROZEN.write_text("".join(f"{fact}\n" for fact in sorted({*frozen(), *current()})))
