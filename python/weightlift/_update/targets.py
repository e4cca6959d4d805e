"""How a version gets from this rank's slices into each kind of target."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch

from weightlift import _torch_hooks, _torch_own_load, _torch_targets, _transformers
from weightlift._group import Alone
from weightlift._lazy import load as _lazy_load
from weightlift._lazy.reader import is_small
from weightlift._lazy.rehearsal import rehearse
from weightlift._torch_contents import Contents
from weightlift._torch_targets import Names
from weightlift._torch_tensors import local
from weightlift._torch_writes import Writes
from weightlift._update.slices import Slice, Slices

Weights = Iterator[tuple[str, torch.Tensor]]
LoadWeights = Callable[[Weights], object]


class Plan(Protocol):
    """Making one refuses what does not fit. Only `write` changes the target."""

    def wanted(self) -> set[Slice]: ...

    def can_repeat(self) -> bool:
        """Whether it is good for another version of the layout."""

    def check_values(self) -> None:
        """After the fetch."""

    def check_memory(self) -> None:
        """Just before `write`."""

    def write(self) -> None: ...


class Rehearsed:
    """A `load_weights` function that has another to stand in for it in the rehearsal."""

    def __init__(self, load_weights: LoadWeights, stand_in: LoadWeights) -> None:
        self.load_weights, self.stand_in = load_weights, stand_in


def plan_for(target: Any, slices: Slices, strict: bool, names: Names | None) -> Plan:
    if isinstance(target, torch.nn.Module | Mapping):
        contents = Contents(slices.scan)
        with contextlib.suppress(_torch_hooks.HookError):
            return _OfTensors(target, slices, contents, strict, names)
        _torch_own_load.check(target, contents)

        def load_state_dict(weights: Weights) -> None:
            keys = target.load_state_dict(dict(weights), strict=False)  # type: ignore[union-attr]
            if (
                strict
                and isinstance(keys, tuple)
                and (problems := _torch_targets.key_problems(*keys))
            ):
                raise _torch_targets.refusal(target, problems)

        return _OfFunction(Rehearsed(load_state_dict, load_state_dict), slices)
    if isinstance(target, Rehearsed):
        return _OfFunction(target, slices)
    if not callable(target):
        raise TypeError(
            f"expected a module, a state dict or a function, not {type(target).__name__}"
        )
    if names is not None:
        raise TypeError("`names` is for a module or a state dict")
    return _OfFunction(Rehearsed(target, target), slices)


class _OfTensors:
    """As `load_into`."""

    def __init__(
        self, target: Any, slices: Slices, contents: Contents, strict: bool, names: Names | None
    ) -> None:
        self._target, self._slices = target, slices
        match = self._match = _transformers.match(target, contents, names, strict, has_init=True)
        if meta := [slot.name for slot in match.slots if slot.tensor.is_meta]:
            problem = f"An update has no memory for meta tensors: {_torch_targets.quoted(meta)}."
            raise _torch_targets.refusal(target, [problem])
        self._writes = Writes()
        self._writes.add(match, local, contents)
        self._places = self._survey()
        needed_values = bool(contents.recorder.reader.touched)
        self._repeats = not needed_values and self._writes.temporaries == len(match.constants)

    def wanted(self) -> set[Slice]:
        passes = map(self._writes.of_pass, self._writes.passes)
        return {one for _, shards in passes for one in self._slices.of(shards)}

    def can_repeat(self) -> bool:
        return self._repeats and self._places == self._survey()

    def check_values(self) -> None:
        self._fill(ahead=True)
        if conflicts := self._writes.conflicts():
            raise _torch_targets.refusal(self._target, conflicts)

    def check_memory(self) -> None:
        if self._places != self._survey():
            raise RuntimeError("the target's tensors have been replaced since `stage`; stage again")

    def write(self) -> None:
        self._writes.wait_for_streams()
        self._writes.mark_changed()
        self._fill(ahead=False)
        self._writes.finish()
        if isinstance(self._target, torch.nn.Module):
            keys = torch.nn.modules.module._IncompatibleKeys(
                self._match.missing[:], self._match.unexpected[:]
            )
            _torch_hooks.run_post_hooks(self._target, keys, set())

    def _fill(self, ahead: bool) -> None:
        for one in self._writes.passes:
            if one.ahead == ahead:
                self._slices.fill(*self._writes.of_pass(one))

    def _keys(self) -> list[Any]:
        if isinstance(self._target, Mapping):
            return list(self._target)
        return [(one, len(one._parameters), len(one._buffers)) for one in self._target.modules()]

    def _survey(self) -> list[tuple[Any, ...]]:
        """Where the tensors that it writes are. FSDP2 gives its shards back only if asked."""
        for module in self._target.modules() if isinstance(self._target, torch.nn.Module) else ():
            if hasattr(module, "reshard") and hasattr(module, "_get_fsdp_state"):
                module.reshard()
        written = {id(one.tensor) for one in self._match.targets}
        held = [
            slot.holder.get(slot.key) for slot in self._match.slots if id(slot.tensor) in written
        ]
        tensors = [local(one.tensor) for one in self._match.targets]
        return [
            (*map(id, held), *self._keys()),
            *((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors),
        ]


class _OfFunction:
    """As `load_with`."""

    def __init__(self, function: Rehearsed, slices: Slices) -> None:
        self._load_weights, self._slices = function.load_weights, slices
        self._copied = set(slices.of(rehearse(function.stand_in, slices.scan)))
        # Those are read in batches, once any is.
        self._copied.update(
            Slice(name, (0,) * len(stored.shape), stored.shape, stored.dtype)
            for name, stored in slices.tensors.items()
            if is_small(stored)
        )

    def wanted(self) -> set[Slice]:
        return self._copied | self._slices.missed

    def can_repeat(self) -> bool:
        return True

    def check_values(self) -> None:
        """The function sees to its own."""

    def check_memory(self) -> None:
        """The function finds its destinations anew."""

    def write(self) -> None:
        scan = self._slices.scan
        _lazy_load.load(Alone(), [scan], lambda weights: self._load_weights(weights.of(scan)))
