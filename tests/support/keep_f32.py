"""What transformers keeps in F32, read from its models' source.

After an upgrade of transformers, `./run exec python -m tests.support.keep_f32` rewrites our table.
"""

import ast
import itertools
import json
import re
from pathlib import Path

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from tests.support.command import ROOT

TABLE = ROOT / "loader/family/precision/keep_f32.json"
LISTS = {"_keep_in_fp32_modules_strict": "always", "_keep_in_fp32_modules": "f16"}
# Published model types that transformers lacks, and the one whose code each of them runs.
RUN_AS = {"kimi_k2": "deepseek_v3"}


def lists_in(folder):
    found = {}
    for path in folder.glob("modeling_*.py"):
        if "_keep_in_fp32_modules" not in (source := path.read_text()):
            continue
        classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
        for line in (line for one in classes for line in one.body if isinstance(line, ast.Assign)):
            if (kind := LISTS.get(ast.unparse(line.targets[0]))) and (
                names := ast.literal_eval(line.value)
            ):
                found[kind] = sorted({*found.get(kind, []), *names})
    return dict(sorted(found.items()))


def literal(pattern):
    """The longest stretch of a pattern, or of a replacement, that stands for itself."""
    pieces = re.split(r"\(.*?\)[?*+]?|\\[\dd][*+]?|\.?[*+]|[$^]", pattern)
    return max(pieces, key=len).replace("\\", "")


def with_stored_names(model_type, names):
    """transformers looks for the names after it has renamed what is stored. This undoes that."""
    names = set(names)
    for conversion in reversed(get_checkpoint_conversion_mapping(model_type) or []):
        for source, target in itertools.product(
            conversion.source_patterns, conversion.target_patterns
        ):
            old, new = literal(source), literal(target).strip(".")
            if any(name in target for name in names):
                names.add(old)
            names |= {n.replace(new, old.strip(".")) for n in names if f".{new}." in f".{n}."}
    return sorted(name for name in names if not any(o in name for o in names - {name}))


def of_transformers():
    models = Path(transformers.__file__).parent / "models"
    found = {
        name: lists_in(models / model_type_to_module_name(name)) for name in CONFIG_MAPPING_NAMES
    }
    table = {
        model_type: {kind: with_stored_names(model_type, names) for kind, names in lists.items()}
        for model_type, lists in found.items()
        if lists
    }
    return dict(sorted((table | {name: table[same] for name, same in RUN_AS.items()}).items()))


if __name__ == "__main__":
    rows = (
        f"  {json.dumps(name)}: {json.dumps(lists)}" for name, lists in of_transformers().items()
    )
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
