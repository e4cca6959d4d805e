"""Makes this checkout's plug-ins visible, as pip would."""

import sys
import tomllib
from pathlib import Path

from bench.settings import ROOT


def install(folder: str) -> None:
    """For this process, and those that multiprocessing starts from it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    info = Path(folder, "weightlift-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: weightlift\nVersion: 0\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in points.items()), sep="\n", file=file)
    sys.path.append(folder)
