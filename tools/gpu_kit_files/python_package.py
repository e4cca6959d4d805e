"""Starts the checks that use the machine's own torch and JAX, in processes of their own.

As a program, it is such a process.
"""

import argparse
import importlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.gpu_kit_files import digests
from tools.gpu_kit_files.context import NOT_RUN_STATUS, PYTHON, Context, NotRunError

PROGRAM = [*PYTHON, "tools.gpu_kit_files.python_package"]
CURE = "put a python3 that has it, with CUDA, first on PATH"
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Task:
    """What a check is called with."""

    kind: str  # "cuda", or "cpu" in a rehearsal.
    checkpoint: Path  # As digests.write_checkpoint writes it.
    rank: int


def why_unusable(framework: str, kind: str) -> str | None:
    try:
        module = importlib.import_module(framework)
    except ImportError as error:
        return f"{sys.executable} has no {framework} ({error})"
    if kind == "cuda" and not (
        module.cuda.is_available() if framework == "torch" else module.default_backend() == "gpu"
    ):
        return f"{framework} {module.__version__} of {sys.executable} cannot use CUDA"
    return None


def kind_of(context: Context) -> str:
    """Neither framework can run on the stand-in driver."""
    return "cpu" if context.rehearse else "cuda"


def environment(context: Context, preallocate: bool = False) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if "XLA_PYTHON_CLIENT" not in name}
    if not preallocate:
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if context.rehearse:
        del env["LD_LIBRARY_PATH"]
    return env | SETTINGS


def run_together(commands: Sequence[Sequence[str]], env: dict[str, str]) -> None:
    """The first to fail ends the others, which may be waiting for it."""
    processes = [subprocess.Popen(command, env=env) for command in commands]
    while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
        time.sleep(0.05)
    for process in processes:
        process.kill()
    if NOT_RUN_STATUS in statuses:
        raise NotRunError(CURE)
    for command, status in zip(commands, statuses, strict=True):
        if status:
            raise RuntimeError(f"{' '.join(command)} ended with status {status}")


def prepare(context: Context, framework: str, check: str) -> list[str]:
    """Writes the checkpoint. Returns the command of the check, which ends with its path."""
    if context.rehearse:
        print(f"{framework} cannot run on the stand-in driver, so these are CPU tensors.")
    checkpoint = context.folder / context.step
    digests.write_checkpoint(checkpoint)
    return [*PROGRAM, framework, check, kind_of(context), str(checkpoint)]


def under_load(framework: str, check: str, preallocate: bool = False) -> Callable[[Context], None]:
    """A step whose check can attach to the checkpoint, which is resident on the first device."""

    def run(context: Context) -> None:
        command = prepare(context, framework, check)
        holder = ["weightlift", "load", command[-1], "--devices", f"1x{kind_of(context)}"]
        # A load that hangs goes on printing its progress, which the watchdog would take for life.
        holder += ["--stall-timeout", str(math.ceil(context.patience / 2)), "--alignment", "64"]
        run_together([[*holder, "--", *command]], environment(context, preallocate))

    return run


def in_ranks(framework: str, check: str, ranks: int) -> Callable[[Context], None]:
    """A step whose check runs in that many processes at once."""

    def run(context: Context) -> None:
        command = prepare(context, framework, check)
        commands = [[*command, "--rank", str(rank)] for rank in range(ranks)]
        run_together(commands, environment(context))

    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("check", help="a function of FRAMEWORK_checks.py")
    parser.add_argument("kind", choices=["cpu", "cuda"])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--rank", type=int, default=0)
    args = parser.parse_args()
    if why := why_unusable(args.framework, args.kind):
        print(why)
        return NOT_RUN_STATUS
    checks = importlib.import_module(f"tools.gpu_kit_files.{args.framework}_checks")
    if args.rank == 0:
        version, package = sys.modules[args.framework].__version__, sys.modules["weightlift"]
        print(f"{args.framework} {version}, weightlift from {package.__path__[0]}")
    getattr(checks, args.check)(Task(args.kind, args.checkpoint, args.rank))
    return 0


if __name__ == "__main__":
    sys.exit(main())
