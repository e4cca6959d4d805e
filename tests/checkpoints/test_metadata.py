"""`inspect --json` shows the __metadata__ of each file."""

import numpy as np
from safetensors.numpy import save_file

from tests.support.command import weightlift


def test_each_file_has_its_own_metadata(tmp_path):
    metadata = {
        "model-00001-of-00003.safetensors": {
            "format": "pt",
            "é😀": 'a "b"\n\x1b\x7f\u202e',
            "": "",
        },
        "model-00002-of-00003.safetensors": None,
        "model-00003-of-00003.safetensors": {"format": "np", "large": "x" * 3_000_000},
    }
    for name, values in metadata.items():
        save_file({name: np.zeros(2, np.float32)}, tmp_path / name, values)
    files = weightlift("inspect", tmp_path, "--json").report()["files"]
    assert {file["name"]: file["metadata"] for file in files} == {
        name: values or {} for name, values in metadata.items()
    }
