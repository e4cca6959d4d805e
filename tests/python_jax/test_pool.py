"""Running out of GPU memory beside JAX's pool, on the stand-in driver.

JAX cannot use that driver. So its pool is memory that the test takes, with statistics to match.
"""

import pytest

from tests.support.checkpoints import MIB, Tensor, write_sparse
from tests.support.command import run
from tests.support.python_package import program

CODE = """
    import json, os, types, jax, weightlift.jax
    from weightlift import _engine, _frameworks, _jax_memory
    MIB = 1 << 20
    stats = None
    _frameworks.jax_device = lambda name: types.SimpleNamespace(memory_stats=lambda: stats)
    _frameworks.to_jax = lambda buffer, *_, **__: buffer
    _jax_memory.engine_device = lambda device: "cuda:1"
    _jax_memory.REGION_BYTES = 8 * MIB
    def jax_load(path):
        tensors = _engine.Checkpoint(path, "", False, "").contents()[0]
        weightlift.jax.load(path, {n: jax.ShapeDtypeStruct(s, "uint8") for n, _, s in tensors})
    load = {
        "load": lambda path: weightlift.load(path, "cuda:1", "jax"),
        "stream": lambda path: list(weightlift.stream(path, ["cuda:0", "cuda:1"], "jax")),
        "jax.load": jax_load,
    }[sys.argv[1]]
    def error_of(load, path, pool_stats, **environment):
        global stats
        stats = pool_stats
        os.environ.update(environment)
        try:
            load(path)
        except MemoryError as error:
            return str(error)
        finally:
            for name in environment:
                del os.environ[name]
    pool = _engine.allocate("cuda:1", [48 * MIB], 256)
    small, huge = sys.argv[2:]
    idle = {"pool_bytes": 48 * MIB, "bytes_limit": 48 * MIB, "bytes_in_use": 8 * MIB}
    print(json.dumps({
        "idle": error_of(load, small, idle),
        "newer name": error_of(load, small, idle, XLA_CLIENT_MEM_FRACTION=".75"),
        "unrelated": [
            error_of(load, huge, idle),
            error_of(load, small, idle | {"bytes_in_use": 47 * MIB}),
            error_of(load, small, idle | {"pool_bytes": 0, "bytes_in_use": 0}),
            error_of(load, small, None),
            error_of(load, small, idle, XLA_PYTHON_CLIENT_PREALLOCATE="false"),
            error_of(lambda path: weightlift.load(path, "cpu", "jax"), huge, idle),
        ],
    }))
"""


@pytest.mark.parametrize("how", ["load", "stream", "jax.load"])
def test_the_pool_is_named_only_where_the_load_would_fit_without_it(tmp_path, stand_in, how):
    small, huge = tmp_path / "small.safetensors", tmp_path / "huge.safetensors"
    write_sparse(small, [Tensor(f"t{i}", "U8", (8 * MIB,)) for i in range(6)])
    write_sparse(huge, [Tensor("huge", "U8", (MIB, MIB))])
    errors = run(program(CODE, how, small, huge), stand_in.env(memory=64 * MIB)).report()
    assert "JAX has preallocated 40 MiB of cuda:1" in errors["idle"]
    assert errors["idle"].endswith(
        "XLA_PYTHON_CLIENT_PREALLOCATE=false, or lower XLA_PYTHON_CLIENT_MEM_FRACTION"
    )
    assert errors["newer name"].endswith("or lower XLA_CLIENT_MEM_FRACTION")
    assert ["JAX" in error for error in errors["unrelated"]] == [False] * 6
    stand_in.assert_used_correctly()
