"""examples/jax_load.py, on two processes of two CPU devices each."""

import contextlib
import re
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from bench.rig.s3_server import reserved_port
from tests.support.command import ROOT, started


@pytest.mark.slow
def test_the_example_computes_with_the_checkpoint(tmp_path):
    generator = np.random.default_rng(0)
    shapes = {"embed.weight": (512, 64), "up.weight": (256, 64), "down.weight": (64, 256)}
    tensors = {name: generator.standard_normal(shape, "float32") for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    embed, up, down = tensors.values()

    command = [sys.executable, ROOT / "examples/jax_load.py", tmp_path, "--processes=2"]
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    with reserved_port() as port, contextlib.ExitStack() as stack:
        command += ["--coordinator", f"127.0.0.1:{port}", "--process"]
        for process in [stack.enter_context(started([*command, i], env)) for i in range(2)]:
            printed = re.search(r"mean output: (\S+)", process.finish().succeeded().stdout)[1]
            expected = (np.maximum(embed @ up.T, 0) @ down.T).mean()
            assert float(printed) == pytest.approx(expected, rel=1e-3)
