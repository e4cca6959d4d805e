"""Loads a module whose hooks need values, by its own `load_state_dict` on lazy tensors."""

from collections.abc import Hashable
from typing import Any

import torch

from weightlift import _torch_targets
from weightlift._fill import Scan
from weightlift._group import Group
from weightlift._lazy import load as _lazy_load
from weightlift._torch_contents import Contents
from weightlift._torch_tensors import view_key


def check(module: Any, contents: Contents) -> None:
    """Refuses what `load_state_dict` would load wrongly without a word."""
    contents.scan.refuse_doubt()
    first: dict[Hashable, str] = {}
    every = {"remove_duplicate": False}
    for key, tensor in [*module.named_parameters(**every), *module.named_buffers(**every)]:
        if key not in contents.tensors:
            continue
        other = first.setdefault(view_key(tensor), key)
        if other != key and not torch.equal(contents.whole(other), contents.whole(key)):
            problem = f'Cannot load "{other}" and "{key}": they are tied, but stored differently.'
            raise _torch_targets.refusal(module, [problem])


def load(
    ranks: Group, scan: Scan, module: Any, strict: bool
) -> tuple[list[str], list[str], list[dict[str, Any]]]:
    """The missing and the unexpected keys, and the jobs' reports.

    All ranks make this call, with None for `module` on those that have loaded theirs already.
    """

    def use(weights: _lazy_load.Weights) -> tuple[list[str], list[str]]:
        keys = module is not None and module.load_state_dict(dict(weights.of(scan)), strict=False)
        # An override returns anything.
        missing, unexpected = keys if isinstance(keys, tuple) and len(keys) == 2 else ([], [])
        if strict and (problems := _torch_targets.key_problems(missing, unexpected)):
            raise _torch_targets.refusal(module, problems)
        return missing, unexpected

    keys, report = _lazy_load.load(ranks, [scan], use)
    return *keys, report["jobs"]
