"""Fuzzes the parsers and protocols with libFuzzer, ASan and UBSan, one target after another."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from fuzz.build import build

TARGETS = ["header", "index", "config", "layout", "exchange", "attach"]


@dataclass
class Outcome:
    cpu_seconds: float
    executions: int
    edges: int
    # The report of a crash, a failed check, a leak, or an input that takes too much time or memory.
    finding: str


def environment(target: str, folder: Path) -> dict[str, str]:
    # The sanitizers know the program by this name only.
    symbolizer = folder / "addr2line"
    symbolizer.unlink(missing_ok=True)
    symbolizer.symlink_to(
        Path(os.environ["WEIGHTLIFT_TOOLCHAIN"]) / "bin/x86_64-conda-linux-gnu-addr2line"
    )
    return {
        **os.environ,
        "FUZZ_TARGET": target,
        "ASAN_OPTIONS": f"allow_addr2line=1:external_symbolizer_path={symbolizer}",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fuzz(program: Path, target: str, seconds: float, folder: Path) -> Outcome:
    """Goes on from the target's corpus, until the first finding or for `seconds` of CPU time."""
    corpus = folder / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    log = folder / f"{target}.log"
    options = {
        "dict": Path(__file__).with_name("words.dict"),
        "artifact_prefix": f"{folder}/{target}-",
        "max_len": 4096,
        "timeout": 60,
        "rss_limit_mb": 2048,
        "malloc_limit_mb": 256,
        "print_final_stats": 1,
        "print_funcs": 0,
    }
    with log.open("w") as output, tempfile.TemporaryDirectory() as scratch:
        process = subprocess.Popen(
            [program, *(f"-{name}={value}" for name, value in options.items()), corpus],
            env={**environment(target, folder), "FUZZ_CORPUS": str(corpus), "TEST_TMPDIR": scratch},
            stderr=output,
        )
        used = 0.0
        while process.poll() is None and (used := cpu_seconds(process.pid)) < seconds:
            time.sleep(0.2)
        process.send_signal(signal.SIGUSR1)  # Asks it to finish.
        failed = process.wait() != 0
    text = log.read_text(errors="replace")

    def last(pattern: str) -> int:
        return int(["0", *re.findall(pattern, text)][-1])

    report = re.split(r"^#\d+\t.*\n", text, flags=re.MULTILINE)[-1]
    finding = f"{report}the fuzzer ended with status {process.returncode}\n" if failed else ""
    return Outcome(used, last(r"executed_units: (\d+)"), last(r" cov: (\d+)"), finding)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time, for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="try just this input")
    args = parser.parse_args()
    if unknown := sorted(set(args.targets) - set(TARGETS)):
        parser.error(f"there is no target {unknown[0]}; choose among {', '.join(TARGETS)}")
    if args.replay and len(args.targets) != 1:
        parser.error("--replay needs one target")

    folder = Path(os.environ["WEIGHTLIFT_CACHE"]) / "fuzz"
    program = build(folder / "build")
    if args.replay:
        return subprocess.call([program, args.replay], env=environment(args.targets[0], folder))
    found = False
    for target in args.targets or TARGETS:
        outcome = fuzz(program, target, args.seconds, folder)
        print(
            f"{outcome.finding}{target}: {outcome.cpu_seconds:.0f} CPU-seconds, "
            f"{outcome.executions:,} executions, {outcome.edges:,} edges, "
            f"{'a finding' if outcome.finding else 'no finding'}",
            flush=True,
        )
        found = found or bool(outcome.finding)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
