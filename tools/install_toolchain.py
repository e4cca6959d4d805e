"""Installs environment.yml into a folder, with no conda client and no root.

Usage: install_toolchain.py ENVIRONMENT_YML PREFIX PACKAGE_CACHE

Runs on the machine's own Python, with py-rattler on its path, before anything else exists.
"""

from __future__ import annotations

import asyncio
import os
import re
import sys
from pathlib import Path

import rattler


async def install(environment: Path, prefix: Path, cache: Path) -> None:
    specs = re.findall(r"^\s+- (\S+)", environment.read_text(), re.MULTILINE)
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=cache / "packages", show_progress=sys.stderr.isatty()
    )


if __name__ == "__main__":
    asyncio.run(install(*map(Path, sys.argv[1:4])))
    # rattler's background threads can crash the interpreter while it shuts down.
    os._exit(0)
