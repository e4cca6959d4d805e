"""The PEP 517 backend, by which pip builds the wheel. It runs on the user's Python."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class UnsupportedOperation(Exception):  # noqa: N818
    """PEP 517 gives it this name."""


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    # pip isolates a build through these, which would break the Pythons that ./run starts.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    # This one may be the only Python that has pip.
    env["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    # The checkout may be a clone that pip deletes next.
    command = [
        str(ROOT / "run"),
        "wheel",
        "--isolated",
        "--folder",
        os.path.abspath(wheel_directory),
    ]
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.returncode)
    return Path(result.stdout.strip()).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("weightlift has no source distribution: build a wheel from git")
