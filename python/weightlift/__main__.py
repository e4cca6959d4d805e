"""Starts the `weightlift` command that the wheel carries."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    command = Path(__file__).with_name("_bin") / "weightlift"
    # Python ignores these, and the command and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command, ["weightlift", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"weightlift: error: cannot run {command}: {error.strerror}")


if __name__ == "__main__":
    main()
