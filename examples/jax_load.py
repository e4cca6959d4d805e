"""Loads a checkpoint as global JAX arrays on several processes. Start it once on each:

    python jax_load.py CHECKPOINT --coordinator HOST:PORT --processes 2 --process 0

With JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES=2 it needs no GPU.
"""

import argparse

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import weightlift.jax

VOCABULARY, WIDTH, HIDDEN = 512, 64, 256


def initial_parameters() -> dict[str, dict[str, jax.Array]]:
    """Stands for a model's init. The checkpoint has embed.weight, up.weight and so on."""
    return {
        "embed": {"weight": jnp.zeros((VOCABULARY, WIDTH))},
        "up": {"weight": jnp.zeros((HIDDEN, WIDTH))},
        "down": {"weight": jnp.zeros((WIDTH, HIDDEN))},
    }


SPECS = {
    "embed": {"weight": PartitionSpec(("fsdp", "tp"))},
    "up": {"weight": PartitionSpec("tp", "fsdp")},
    "down": {"weight": PartitionSpec("fsdp", "tp")},
}


def mean_output(parameters: dict[str, dict[str, jax.Array]], tokens: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(parameters["embed"]["weight"][tokens] @ parameters["up"]["weight"].T)
    return (hidden @ parameters["down"]["weight"].T).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--coordinator", required=True, help="an address of process 0")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,
    )
    mesh = Mesh([jax.local_devices(process) for process in range(args.processes)], ("fsdp", "tp"))

    # Shapes and shardings only: no memory is taken until the load.
    abstract = jax.tree.map(
        lambda leaf, spec: leaf.update(sharding=NamedSharding(mesh, spec)),
        jax.eval_shape(initial_parameters),
        SPECS,
    )
    parameters = weightlift.jax.load(args.checkpoint, abstract)
    output = jax.jit(mean_output)(parameters, jnp.arange(VOCABULARY))
    print(f"mean output: {float(output)}")


if __name__ == "__main__":
    main()
