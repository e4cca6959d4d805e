"""Runs a command in namespaces of its own, as a container would."""

import shutil

import pytest

from tests.support.command import run


def unshared(*flags):
    """Words to put before a command. Skips the test where the system does not allow this."""
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    for user in [], ["--user", "--map-root-user"]:
        words = ["unshare", *user, *flags]
        if (trial := run([*words, "true"])).status == 0:
            return words
    pytest.skip(f"namespaces are not allowed here: {trial.stderr.strip()}")
