"""Makes the processes of one machine seem to be on several. It needs root and `ip`."""

import functools
import os
import shlex
import subprocess
import uuid

# Workers do not dial another machine's loopback. This is from the block for examples, RFC 5737.
ADDRESS = "192.0.2.1"


@functools.cache
def are_available():
    trial = ["unshare", "--mount", "--net", "ip", "link", "set", "lo", "up"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def enter_own_network():
    """From now on this thread, and what it starts, has only loopback and ADDRESS."""
    os.unshare(os.CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)


def on_own_machine(boot_id, hidden=None):
    """Words to put before a command, so that it seems to run on another kernel, whose id is kept in
    the file `boot_id`. There the folder `hidden` is empty."""
    if not boot_id.exists():
        boot_id.write_text(f"{uuid.uuid4()}\n")
    steps = [["mount", "--bind", str(boot_id), "/proc/sys/kernel/random/boot_id"]]
    steps += [["mount", "-t", "tmpfs", "empty", str(hidden)]] if hidden else []
    script = " && ".join([*map(shlex.join, steps), 'exec "$@"'])
    return ["unshare", "--mount", "sh", "-c", script, "sh"]
