"""The kit's steps, in order. As a program, it runs the one that its argument's Context names."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from bench import report
from bench.process import measure
from tools.gpu_kit_files import attach, casts, digests, job, models, python_package, races, rates
from tools.gpu_kit_files.context import NOT_RUN_STATUS, Context, NotRunError

STAND_IN_MODEL = "Stand-in GPU"


@dataclass(frozen=True)
class Step:
    run: Callable[[Context], None]  # Raises RuntimeError or OSError to fail.
    # Steps that time loads divide what the checks leave of the budget, in these proportions.
    weight: int = 0
    least_gpus: int = 1


def find_gpus(context: Context) -> None:
    context.announce(report.machine(context.folder))
    driver = report.find(r"NVRM version:.*? (\d+\.[\d.]+)", "/proc/driver/nvidia/version")
    context.announce(f"NVIDIA kernel module: {driver}")
    tiny = models.write(context.folder / "tiny", [{"tiny": [1]}])
    load = measure(["weightlift", "load", str(tiny.path), "--devices", "cuda", "--json"])
    for device in load.output["hosts"][0]["devices"]:
        if device["model"] == STAND_IN_MODEL and not context.rehearse:
            raise RuntimeError(
                "the driver is the stand-in: clear LD_LIBRARY_PATH, or pass --rehearse"
            )
        uuid = device["uuid"]
        context.announce(f"{device['name']}: {device['model']}, {uuid}", uuid=uuid)


def run_suite(context: Context) -> None:
    env = {**os.environ, "TEST_TMPDIR": str(context.folder)}
    status = subprocess.run(["device_suite"], env=env, check=False).returncode
    if status != 0:
        raise RuntimeError(f"the device suite ended with status {status}")


FIRST = "gpus"  # It always runs, and the others need it to pass.
STEPS = {
    FIRST: Step(find_gpus),
    "suite": Step(run_suite),
    "digests": Step(lambda context: digests.run(context.folder, context.gpus())),
    "casts": Step(lambda context: casts.run(context.folder, context.gpus())),
    "attach": Step(lambda context: attach.run(context.folder, context.uuids())),
    "job": Step(job.run),
    "torch": Step(python_package.under_load("torch", "check_calls")),
    "ipc": Step(python_package.in_ranks("torch", "check_ipc", 1)),
    "jax": Step(python_package.under_load("jax", "check_calls")),
    "donation": Step(python_package.under_load("jax", "check_donation")),
    "preallocation": Step(python_package.under_load("jax", "check_pool", preallocate=True)),
    "exchange": Step(python_package.in_ranks("torch", "check_exchange", 2)),
    "cross-gpu": Step(python_package.under_load("torch", "check_cross_gpu"), least_gpus=2),
    "nccl": Step(python_package.in_ranks("torch", "check_nccl", 2), least_gpus=2),
    "cached": Step(races.cached, weight=10),
    "tp": Step(rates.tensor_parallel, weight=2),
    "cast": Step(rates.cast, weight=2),
    "stream": Step(rates.stream, weight=2),
    "cold": Step(races.cold, weight=5),
}


def main() -> int:
    context = Context.from_json(sys.argv[1])
    try:
        STEPS[context.step].run(context)
    except (RuntimeError, OSError) as error:
        context.save(error=str(error))
        print(f"FAILED: {error}")
        return 1
    except NotRunError as error:
        print(f"NOT RUN: {error}")
        return NOT_RUN_STATUS
    return 0


if __name__ == "__main__":
    sys.exit(main())
