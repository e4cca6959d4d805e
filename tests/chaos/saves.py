"""Seeded saves of a small Llama from 3 FSDP2 ranks, with one fault each.

Afterwards weightlift and transformers must both find the old checkpoint or the new one, whole, and
the next save must leave nothing else.
"""

import copy
import errno
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.tensor
import transformers
from torch.distributed.fsdp import fully_shard

import weightlift.torch
from bench import report
from tests.support.command import TIMEOUT
from tests.support.families import LLAMA

RANKS = 3
FAULTS = {"kill": 0, "write error": errno.EIO, "full disk": errno.ENOSPC, "kill at any time": None}
OLD, NEW, WRONG = "old", "new", "wrong"
OPTIONS = {"max_shard_size": "100KB", "staging_bytes": "256K", "overwrite": True}


def llama(seed, **changes):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**LLAMA | changes))


def be_rank(rank, model, folder, fault, wait):
    """Writes how the save has ended beside the folder."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=RANKS)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    dist.barrier()
    if isinstance(fault, str):
        os.environ["WRITE_FAULT"] = fault
    elif fault is not None:
        threading.Timer(fault, os.kill, [os.getpid(), signal.SIGKILL]).start()
    try:
        result = weightlift.torch.save(model, folder, dist.group.WORLD, wait=wait, **OPTIONS)
        said = None if wait or result.result() else "no report"
    except Exception as error:
        said = f"{type(error).__name__}: {error}"
    Path(f"{folder}.new{rank}").write_text(json.dumps(said))
    Path(f"{folder}.new{rank}").rename(f"{folder}.{rank}")


def errors_of_ranks(model, folder, victim, fault, wait):
    """By rank, for those that have lived to tell: None, or the error."""
    children = []
    for rank in range(RANKS):
        if (child := os.fork()) == 0:
            try:
                signal.alarm(TIMEOUT)
                be_rank(rank, model, folder, fault if rank == victim else None, wait)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        children.append(child)
    ends = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert -signal.SIGALRM not in ends, f"a rank hangs: {ends}"
    files = {rank: Path(f"{folder}.{rank}") for rank in range(RANKS)}
    errors = {rank: json.loads(file.read_text()) for rank, file in files.items() if file.exists()}
    assert errors.keys() >= set(files) - {victim}, f"a rank has died: {ends}"
    return errors


def found_in(folder, models):
    """The name of the model that both readers find, or OLD if there was none and they find none."""

    def named(state):
        for name, model in models.items():
            own = model.state_dict()
            if own.keys() == state.keys() and all(torch.equal(own[k], state[k]) for k in own):
                return name
        return WRONG

    absent = WRONG if OLD in models else OLD
    try:
        ours = named(weightlift.load(folder))
    except (FileNotFoundError, ValueError):
        ours = absent
    try:
        model = transformers.LlamaForCausalLM.from_pretrained(folder)
        theirs = named(model.state_dict())
        assert theirs == WRONG or model.config.rms_norm_eps == models[theirs].config.rms_norm_eps
    except OSError:
        theirs = absent
    assert ours == theirs != WRONG, f"weightlift finds {ours}, and transformers {theirs}"
    return ours


def trial(rng, kind, folder):
    """Returns what the folder holds, and whether the save was seen to fail."""
    models = {OLD: llama(0), NEW: llama(1, rms_norm_eps=rng.choice([1e-6, 1e-3]))}
    before = rng.choice(["nothing", "one file", "shards", "ours"])
    if before == "nothing":
        del models[OLD]
    elif before == "ours":
        weightlift.torch.save(models[OLD], folder, **OPTIONS)
    else:
        models[OLD].save_pretrained(folder, max_shard_size="100KB" if before == "shards" else "1GB")
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text("mine")

    # Rank 0 also makes the changes of the commit.
    victim = rng.choice([0, 0, 0, 1, 2])
    fault = f"{rng.randrange(90 if victim == 0 else 8)} {FAULTS[kind]} {folder}"
    fault = rng.uniform(0, 0.25) if FAULTS[kind] is None else fault
    errors = errors_of_ranks(copy.deepcopy(models[NEW]), folder, victim, fault, rng.random() < 0.7)
    found = found_in(folder, models)
    if len(errors) == RANKS:
        assert {error is None for error in errors.values()} == {found == NEW}, errors
    assert found == NEW or None not in errors.values(), errors
    if FAULTS[kind]:
        assert all(os.strerror(FAULTS[kind]) in error for error in errors.values() if error), errors

    weightlift.torch.save(models[NEW], folder, **OPTIONS)
    assert found_in(folder, models) == NEW
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    others = {file.name for file in folder.iterdir()} - set(index["weight_map"].values())
    configs = {"config.json", "generation_config.json", "model.safetensors.index.json"}
    assert others == {"tokenizer.json", *configs}, others
    assert (folder / "tokenizer.json").read_text() == "mine"
    return found, len(errors) < RANKS or any(errors.values())


def main(first, seeds):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = {kind: Counter() for kind in FAULTS}
    for seed in range(first, first + seeds):
        kind, began = [*FAULTS][seed % len(FAULTS)], time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                found, failed = trial(random.Random(seed), kind, Path(scratch, "model"))
            except Exception:
                found, failed = WRONG, False
                report.progress(traceback.format_exc())
                print(f"Went wrong: ./run chaos --first {seed} --seeds 1 --only saves")
        counts[kind].update({found: 1, "saves": 1, "cut short": int(failed)})
        report.progress(f"save {seed}: {found} after {time.monotonic() - began:.1f} s: {kind}")
    columns = ["saves", "cut short", OLD, NEW, WRONG]
    rows = [[kind, *(str(own[column]) for column in columns)] for kind, own in counts.items()]
    print(report.table(["fault", *columns], rows))
    return int(any(own[WRONG] for own in counts.values()))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
