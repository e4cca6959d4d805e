"""Races our loader for vLLM against its default one and Run:ai's, on a mixture of experts.

The workers stay alive. Every loader must give each worker the same parameters.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench import checkpoints, free_memory, page_cache, report, rig
from bench.cluster import models
from bench.cluster.models import Model
from bench.rig.network import Daemon
from bench.settings import ROOT, Settings

OURS, FORMATS = "weightlift", ["weightlift", "auto", "runai_streamer"]
TOPOLOGIES = {
    "tp 4": {"tensor_parallel_size": 4},
    "dp 2 x tp 2": {"tensor_parallel_size": 2, "data_parallel_size": 2},
}
STORE_RATE, STORE_TARGET, PEER_TARGET, RECORDING_ALLOWANCE = 60e6, 1.02, 0.85, 2
PATIENCE = 600


class Workers:
    """vLLM's workers, each in a process of its own."""

    def __init__(self, daemons: Sequence[Daemon]) -> None:
        self._daemons, self._numbers = daemons, itertools.count()

    def load(self, path: str, load_format: str, options: dict[str, Any]) -> tuple[float, str]:
        """The seconds, and the workers' checksums."""
        number = next(self._numbers)
        for one in self._daemons:
            one.tell(json.dumps([number, path, load_format, options]))
        lines = [one.wait_for(rf"answer {number}: (.*)\n", PATIENCE)[1] for one in self._daemons]
        answers = list(map(json.loads, lines))
        return max(one["seconds"] for one in answers), str([one["checksum"] for one in answers])


def command(store: str, interface: str, rank: int, ranks: int) -> list[str]:
    python = os.environ["WEIGHTLIFT_VLLM_PYTHON"]
    return [python, "-m", "bench.vllm_rank", store, interface, str(rank), str(ranks)]


@contextlib.contextmanager
def on_this_host(ranks: int) -> Iterator[Workers]:
    with contextlib.ExitStack() as stack:
        folder, daemons = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for rank in range(ranks):
            log = stack.enter_context((folder / str(rank)).open("w"))
            words = command(f"file://{folder}/store", "lo", rank, ranks)
            popen = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True, cwd=ROOT
            )
            daemons.append(Daemon(stack.enter_context(popen), folder / str(rank)))
            stack.callback(popen.kill)
        yield Workers(daemons)


def mixture(
    store: Path, layers: int, experts: int, width: int, vocabulary: int, inner: int = 0
) -> Model:
    """As Qwen3-MoE, with 4 heads. An expert's `inner` width is by default the model's."""
    inner = inner or width
    matrix, shapes = [width, width], checkpoints.Shapes()
    for layer in range(layers):
        own = {f"self_attn.{part}_proj": matrix for part in "qkvo"} | {"mlp.gate": [experts, width]}
        own |= {f"self_attn.{part}_norm": [width // 4] for part in "qk"}
        own |= {f"{part}_layernorm": [width] for part in ("input", "post_attention")}
        for expert, part in itertools.product(range(experts), ("gate", "up", "down")):
            own[f"mlp.experts.{expert}.{part}_proj"] = (
                [width, inner] if part == "down" else [inner, width]
            )
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    shapes |= {"model.norm.weight": [width]}
    shapes |= {f"{name}.weight": [vocabulary, width] for name in ("model.embed_tokens", "lm_head")}
    model = models.write(store, f"mixture-{layers}-{experts}-{width}", shapes, files=4)
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "vocab_size": vocabulary,
        "head_dim": width // 4,
        "hidden_size": width,
        "moe_intermediate_size": inner,
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 4),
    }
    (model.folder / "config.json").write_text(json.dumps(config))
    return model


def check_equal(checksums: set[str]) -> None:
    if len(checksums) > 1:
        raise RuntimeError("the loaders gave different parameters")


def on_four_hosts(model: Model) -> None:
    print(f"{model.size / 1e6:.0f} MB on 4 hosts, from {STORE_RATE / 1e6:.0f} MB/s. One run.\n")
    header = ["topology", "loader", "k: store / size", "seconds", f"to ours ({PEER_TARGET} k)"]
    print(report.table(header, []), flush=True)
    store = model.folder.parent
    with (
        tempfile.TemporaryDirectory(dir=store) as copies,
        rig.started(store, 4, STORE_RATE) as hosts,
    ):
        starts = [command("tcp://host0:29500", "eth0", rank, 4) for rank in range(4)]
        workers = Workers([hosts.start(*one) for one in zip(starts, hosts.hosts, strict=True)])
        for number, (topology, options) in enumerate(TOPOLOGIES.items()):
            checksums, ours = set(), 0.0
            for load_format in FORMATS:
                # No host has a fresh copy in its cache.
                copy = shutil.copytree(model.folder, Path(copies, f"{number}{load_format}"))
                before = sum(read.size for read in hosts.store_reads())
                path = f"{rig.MOUNT}/{copy.relative_to(store)}"
                seconds, checksum = workers.load(path, load_format, options)
                k = (sum(read.size for read in hosts.store_reads()) - before) / model.size
                checksums.add(checksum)
                ours = ours or seconds
                if load_format == OURS:
                    cells = [report.at_most(k, STORE_TARGET), f"{seconds:.2f}", ""]
                else:
                    cells = [
                        f"{k:.3f}",
                        f"{seconds:.2f}",
                        report.at_least(seconds / ours, PEER_TARGET * k),
                    ]
                report.print_row([topology, load_format, *cells])
            check_equal(checksums)


def race(
    workers: Workers, model: Model, state: str, formats: list[str], rounds: int
) -> list[float]:
    """Each loader's median, at tp 2."""
    seconds: dict[str, list[float]] = {name: [] for name in formats}
    checksums, turns = set(), formats * rounds
    random.Random(0).shuffle(turns)
    for load_format in turns:
        for path in model.files:
            page_cache.PREPARE[state](path)
        free_memory.warm(2 * model.size)
        took, checksum = workers.load(str(model.folder), load_format, {"tensor_parallel_size": 2})
        seconds[load_format].append(took)
        checksums.add(checksum)
    check_equal(checksums)
    return [statistics.median(seconds[name]) for name in formats]


def run(settings: Settings) -> None:
    store, small = settings.folder / "store", settings.small
    width = 256 if small else 1024
    model = mixture(store, 8, 32, width, 32_000)
    with on_this_host(2) as workers:
        race(workers, mixture(store, 1, 4, 256, 512), "cached", FORMATS, 1)  # Finishes the imports.
        print(
            f"{model.size / 1e6:.0f} MB at tp 2, one host. Seconds, medians of {settings.rounds}.\n"
        )
        print(report.table(["files", *FORMATS, "the quicker peer to ours (1)"], []))
        for state in page_cache.PREPARE:
            times = race(workers, model, state, FORMATS, settings.rounds)
            ratio = report.at_least(min(times[1:]) / times[0], 1)
            report.print_row([state, *(f"{one:.3f}" for one in times), ratio])
        layers = 2 if small else 116
        ours, theirs = race(
            workers, mixture(store, layers, 256, 128, 512, 32), "cached", FORMATS[:2], 1
        )
        verdict = report.verdict(ours <= theirs + RECORDING_ALLOWANCE)
        print(
            f"\n{layers * (3 * 256 + 9) + 3:,} small tensors, cached: {ours:.1f} s, and "
            f"{theirs:.1f} s "
            f"with the default loader (at most {RECORDING_ALLOWANCE} s more: {verdict}).\n"
        )
    if lacking := rig.missing():
        print(f"The cluster is skipped: it needs {lacking}.")
    else:
        on_four_hosts(mixture(store, 2, 16, width, 32_000))
