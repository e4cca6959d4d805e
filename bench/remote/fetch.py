"""`fetch` against `hf download`, and what checking costs a load."""

import os
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

from bench import checkpoints, free_memory, page_cache, report
from bench.checkpoints import Checkpoint
from bench.process import Finished, measure
from bench.remote.hub import COMMIT, FILE, MODEL, hub
from bench.remote.relay import Relay
from bench.settings import Settings

STORE_RATE = 500e6
LOAD = ["weightlift", "load", f"hf://{MODEL}", "--devices=cpu", "--json"]


class Race:
    def __init__(self, checkpoint: Checkpoint, home: Path, rounds: int) -> None:
        self._checkpoint, self._home, self._rounds = checkpoint, home, rounds
        self._cached = home / f"huggingface/hub/models--bench--model/snapshots/{COMMIT}/{FILE}"

    def _run(self, command: list[str], port: int) -> Finished:
        page_cache.fill(self._checkpoint.path)
        os.sync()
        free_memory.warm(self._checkpoint.tensor_bytes * 3 // 2)
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "XDG_CACHE_HOME": str(self._home),
            "no_proxy": "127.0.0.1",
        }
        return measure(command, env)

    def empty_cache(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)

    def download(self, command: list[str], port: int) -> Finished:
        self.empty_cache()
        finished = self._run(["sh", "-c", '"$@" >&2 && echo {}', "sh", *command], port)
        if Checkpoint(self._cached, 0).file_digest != self._checkpoint.file_digest:
            raise RuntimeError(f"{command[0]} fetched wrong bytes")
        return finished

    def load(self, port: int, checked: bool) -> Finished:
        finished = self._run([*LOAD, *["--no-verify"] * (not checked)], port)
        if checked and finished.output["checked_files"] != [FILE]:
            raise RuntimeError("the load checked nothing")
        return finished

    def forget_checks(self) -> None:
        shutil.rmtree(self._home / "weightlift", ignore_errors=True)

    def compare(
        self, case: str, target: float | None, runs: Mapping[str, Callable[[], Finished]]
    ) -> None:
        """Prints a row for the first of two over the second."""
        results: dict[str, list[Finished]] = {name: [] for name in runs}
        shuffler = random.Random(0)
        for _ in range(self._rounds):
            for name in shuffler.sample([*runs], len(runs)):
                results[name].append(runs[name]())
        cells, medians = [case], []
        for name, own in results.items():
            seconds = [one.wall_seconds for one in own]
            cpu = statistics.median(one.cpu_seconds for one in own)
            medians.append(statistics.median(seconds))
            cells.append(f"{name}: {medians[-1]:.3f} ({report.spread(seconds)}; {cpu:.2f})")
        ratio = medians[0] / medians[1]
        verdict = (
            f"{ratio:.2f}" if target is None else f"{report.at_most(ratio, target)}, of {target}"
        )
        report.print_row([*cells, verdict])


def run(settings: Settings) -> None:
    shapes = checkpoints.llama_shapes(layers=4, shrink=8 if settings.small else 1)
    checkpoint = checkpoints.generate(settings.folder, shapes)
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    print(
        f"{checkpoint.tensor_bytes / 1e9:.2f} GB in one file, from nginx on loopback. "
        f"huggingface_hub {version('huggingface_hub')}. Whole commands: the median of "
        f"{settings.rounds}, and in brackets the range and the CPU-seconds.\n"
    )
    print(report.table(["case", "seconds", "against", "ratio"], []))
    with (
        tempfile.TemporaryDirectory(dir=settings.folder) as folder,
        hub(Path(folder), checkpoint) as port,
        Relay(port, total=STORE_RATE) as capped,
    ):
        race = Race(checkpoint, Path(folder, "home"), settings.rounds)

        def loads(port: int) -> dict[str, Callable[[], Finished]]:
            return {
                "checked": lambda: race.load(port, checked=True),
                "unchecked": lambda: race.load(port, checked=False),
            }

        def downloads(port: int) -> dict[str, Callable[[], Finished]]:
            return {
                "fetch": lambda: race.download(["weightlift", "fetch", f"hf://{MODEL}"], port),
                "hf download": lambda: race.download(["hf", "download", MODEL], port),
            }

        def first_load() -> Finished:
            race.forget_checks()
            return race.load(port, checked=True)

        race.compare("a load at 500 MB/s", 1.1, loads(capped.port))
        race.compare("a download at 500 MB/s", 1, downloads(capped.port))
        race.compare("a download, uncapped", 1, downloads(port))
        race.compare("the first load from the cache", None, loads(port) | {"checked": first_load})
        race.compare("a later load from the cache", 1, loads(port))
