"""Matches a module or state dict against a checkpoint. It writes to no tensor."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weightlift import _frameworks, _torch_hooks
from weightlift._fill import Stored
from weightlift._torch_hooks import Copy, Outcome
from weightlift._torch_tensors import extent, is_dtensor, local, obstacle, storage_key, view_key

Names = Mapping[str, str | None] | Callable[[str], str | None]

# Activation checkpointing takes this out of the keys of a state dict.
WRAPPED = "_checkpoint_wrapped_module."
# Of names in a list, and of problems in an error, which is to fit on a screen.
_MOST_SHOWN = 8
_NOT_OWNED = "it is not a parameter or buffer, nor a view of one"


@dataclass(frozen=True, eq=False)
class Slot:
    """A place where the module or state dict keeps a tensor."""

    name: str
    tensor: torch.Tensor
    holder: Any  # A dict.
    key: str


@dataclass(frozen=True, eq=False)
class Target:
    """A tensor, and the box of a stored one that it takes, in stored elements."""

    key: str
    tensor: torch.Tensor
    source: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str | None  # The tensor's, as safetensors spells it. None if the engine cannot make it.

    @property
    def described(self) -> str:
        return _described(self.key, self.source)


@dataclass(frozen=True)
class Match:
    targets: list[Target]  # Tied tensors have one for each stored name.
    constants: list[tuple[torch.Tensor, torch.Tensor]]  # Tensors, and the values that hooks give.
    slots: list[Slot]
    # Of the meta tensors that the checkpoint does not fill: those for `init`, and those to zero.
    unfilled: list[Slot]
    counters: list[Slot]
    missing: list[str]
    unexpected: list[str]
    # The keys whose own shape no stored tensor matches: the missing ones, and those that a hook
    # has excused, given a default or resized.
    unproven: list[str]


def match(
    whole: torch.nn.Module | Mapping[str, Any],
    stored: Mapping[str, Stored],
    names: Names | None,
    strict: bool,
    has_init: Callable[[str], bool],
) -> Match:
    """Raises RuntimeError with everything that stands in the way.

    HookError means that only the module's own `load_state_dict` can load it, and that it would.
    """
    if not isinstance(whole, Mapping | torch.nn.Module):
        raise TypeError(f"expected a module or a state dict, not {type(whole).__name__}")
    if isinstance(whole, Mapping) or not _torch_hooks.has_hooks(whole):
        return _match(whole, stored, names, strict, has_init, hooked=False)
    with _torch_hooks.restored_on_failure(whole):
        return _match(whole, stored, names, strict, has_init, hooked=True)


def refusal(whole: object, problems: Sequence[str]) -> RuntimeError:
    title = f"Error(s) in loading {type(whole).__name__}:"
    more = [f"And {len(problems) - _MOST_SHOWN} more."] if len(problems) > _MOST_SHOWN else []
    return RuntimeError("\n\t".join([title, *map(_printable, problems[:_MOST_SHOWN]), *more]))


def key_problems(missing: Sequence[str], unexpected: Sequence[str]) -> list[str]:
    """What a strict load objects to."""
    kinds = {"Missing": missing, "Unexpected": unexpected}
    listed = [f"{kind} key(s) in the checkpoint: {quoted(k)}." for kind, k in kinds.items() if k]
    return [*_prefix_advice(missing, unexpected), *listed]


def _prefix_advice(missing: Sequence[str], unexpected: Sequence[str]) -> list[str]:
    """If most of the missing keys are stored under another prefix, says how to load them."""
    by_tail: dict[str, list[str]] = {}
    for name in unexpected:
        for head, tail in _cuts(name):
            by_tail.setdefault(tail, []).append(head)
    votes = Counter(
        (ours, theirs)
        for key in missing
        for ours, tail in _cuts(key)
        for theirs in by_tail.get(tail, ())[:_MOST_SHOWN]
    )
    for (ours, theirs), count in votes.most_common(1):
        if 2 * count > len(missing) and (count > 1 or not (ours and theirs)):
            key = f'key.removeprefix("{ours}")' if ours else "key"
            name = f'"{theirs}" + {key}' if theirs else key
            return [
                f'The prefix differs: the keys start with "{ours}" where the checkpoint\'s start '
                f'with "{theirs}". Pass names=lambda key: {name}.'
            ]
    return []


def _cuts(key: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a prefix of whole parts off it, the shortest first."""
    for at in [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]:
        yield key[:at], key[at:]


def _match(
    whole: Any,
    stored: Mapping[str, Stored],
    names: Names | None,
    strict: bool,
    has_init: Callable[[str], bool],
    hooked: bool,
) -> Match:
    # First, since it makes FSDP2 put its shards back in place of gathered parameters.
    entries = whole if isinstance(whole, Mapping) else whole.state_dict(keep_vars=True)
    slots, counters = _survey(whole)
    owned = {storage_key(slot.tensor) for slot in slots}
    wanted = {key: name for key in entries if (name := stored_name(key, names)) is not None}
    sources = {key: name for key, name in wanted.items() if name in stored}
    views = {key: view_key(value) for key, value in entries.items() if torch.is_tensor(value)}
    problems = [
        f"Cannot load {_described(key, name)}: {_NOT_OWNED}."
        for key, name in sources.items()
        if key not in views or storage_key(entries[key]) not in owned
    ]
    if hooked and problems and names is None and _is_ordinary(slots):
        raise _torch_hooks.HookError(problems[0])
    taken = set(sources.values())
    outcome = Outcome(
        [Copy(key, entries[key], name) for key, name in sources.items() if key in views],
        missing=[key for key in wanted if key not in sources],
        unexpected=[name for name in stored if name not in taken],
    )
    if hooked:
        # A stored name that no key takes may be one that a hook knows.
        state = sources | {name: name for name in outcome.unexpected if name not in entries}
        try:
            rehearsed = _torch_hooks.rehearse(whole, state, stored, owned)
        except _torch_hooks.HookError as error:
            if error.needs_values and names is None and _is_ordinary(slots):
                raise
            raise refusal(whole, [*problems, str(error)]) from error.__cause__
        slots, counters = _survey(whole)  # A hook may have replaced a tensor.
        left_out = set(views.values()) - {views.get(key) for key in wanted}
        views = {slot.name: view_key(slot.tensor) for slot in slots} | views
        outcome = _in_callers_terms(rehearsed, outcome, state, views, left_out)
        if (
            (misplaced := list(_misplaced(outcome, slots)))
            and names is None
            and _is_ordinary(slots)
        ):
            raise _torch_hooks.HookError(misplaced[0])
        problems += misplaced

    targets: dict[tuple[Hashable, str], Target] = {}
    filled = {view_key(tensor) for tensor, _ in outcome.constants}
    for key, tensor, name in outcome.copies:
        filled.add(view := view_key(tensor) if hooked else views[key])
        try:
            targets.setdefault((view, name), _target(key, tensor, name, stored[name]))
        except ValueError as error:
            problems.append(f"Cannot load {_described(key, name)}: {error}.")
    covered = filled | {view_key(slot.tensor) for slot in counters}
    missing = [key for key in outcome.missing if views.get(key) not in covered]
    if strict:
        problems[:0] = key_problems(missing, outcome.unexpected)

    unfilled: dict[Hashable, Slot] = {}
    for slot in slots:
        if not slot.tensor.is_meta:
            continue
        if reason := obstacle(slot.tensor):
            problems.append(f'Cannot materialise "{slot.name}": {reason}.')
        elif not isinstance(slot.holder, MutableMapping):
            problems.append(f'Cannot materialise "{slot.name}": the state dict is read-only.')
        elif (view := view_key(slot.tensor)) not in covered:
            unfilled.setdefault(view, slot)
    reported = set(missing) if strict else set()
    left = [slot.name for slot in unfilled.values() if slot.name not in reported]
    if left := [name for name in left if not has_init(name)]:
        problems.append(
            f"Meta tensor(s) that the checkpoint does not fill: {quoted(left)}. Pass init=."
        )
    if problems:
        raise refusal(whole, problems)
    proven = {view for view, _ in targets} | {view_key(slot.tensor) for slot in counters}
    return Match(
        targets=list(targets.values()),
        constants=outcome.constants,
        slots=slots,
        unfilled=list(unfilled.values()),
        counters=[s for s in counters if s.tensor.is_meta and view_key(s.tensor) not in filled],
        missing=missing,
        unexpected=outcome.unexpected,
        unproven=[key for key in wanted if views.get(key) not in proven],
    )


def _is_ordinary(slots: Sequence[Slot]) -> bool:
    """Whether `load_state_dict` can fill them from whole tensors."""
    return not any(slot.tensor.is_meta or is_dtensor(slot.tensor) for slot in slots)


def _in_callers_terms(
    rehearsed: Outcome,
    plain: Outcome,
    state: Mapping[str, str],
    views: Mapping[str, Hashable],
    left_out: set[Hashable],
) -> Outcome:
    """With the keys of `state_dict()` and the stored names, and without what `names` leaves out."""
    missing = [key.replace(WRAPPED, "") for key in rehearsed.missing]
    unexpected = [key.replace(WRAPPED, "") for key in rehearsed.unexpected]
    return Outcome(
        [copy for copy in rehearsed.copies if view_key(copy.tensor) not in left_out],
        [key for key in dict.fromkeys(missing) if views.get(key) not in left_out],
        [state.get(key, key) for key in dict.fromkeys(unexpected)]
        + [name for name in plain.unexpected if state.get(name) != name],
        [pair for pair in rehearsed.constants if view_key(pair[0]) not in left_out],
    )


def _misplaced(outcome: Outcome, slots: Sequence[Slot]) -> Iterator[str]:
    """Objects to the hooks' copies whose effect would depend on when they are made."""
    owners = {storage_key(slot.tensor): slot.name for slot in slots}
    preset = {storage_key(tensor) for tensor, _ in outcome.constants}
    for key, tensor, name in outcome.copies:
        if (storage := storage_key(tensor)) not in owners:
            why = "copies it into a tensor that is no parameter or buffer"
        elif storage in preset:
            why = f'also gives "{owners[storage]}" values of its own'
        else:
            continue
        yield f"Cannot load {_described(key, name)}: a load hook {why}. {_torch_hooks.CURE}."


def _described(key: str, source: str) -> str:
    return f'"{key}"' if source == key else f'"{key}" from "{source}"'


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(f'"{name}"' for name in names[:_MOST_SHOWN]) + more


def local_box(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets and shape of this process's part. Raises ValueError if that is not a box."""
    if not is_dtensor(tensor):
        return (0,) * tensor.ndim, tuple(tensor.shape)
    from weightlift._torch_placements import box_of

    mesh, own = tensor.device_mesh, local(tensor)
    if (coordinate := mesh.get_coordinate()) is None:
        return (0,), (0,)
    offsets, shape = box_of(tensor.shape, tensor.placements, mesh.shape, coordinate)
    if shape != tuple(own.shape) and (0 not in shape or own.numel()):
        raise ValueError(
            f"its local shard has shape {list(own.shape)}, but {tensor.placements} "
            f"gives this rank {list(shape)}"
        )
    return offsets, shape


def _survey(whole: Any) -> tuple[list[Slot], list[Slot]]:
    """Every tensor's slot, and the slots that a checkpoint may leave out."""
    if isinstance(whole, Mapping):
        return list(_slots("", whole)), []
    slots: list[Slot] = []
    counters: list[Slot] = []
    for path, module in whole.named_modules():
        prefix = f"{path}.".replace(WRAPPED, "") if path else ""
        buffers = list(_slots(prefix, module._buffers))
        # An attribute with a history, such as weight_norm's, is computed anew at each call.
        plain = [slot for slot in _slots(prefix, vars(module)) if slot.tensor.grad_fn is None]
        slots += [*_slots(prefix, module._parameters), *buffers, *plain]
        if isinstance(module, torch.nn.modules.batchnorm._NormBase):
            counters += [slot for slot in buffers if slot.key == "num_batches_tracked"]
    return slots, counters


def _slots(prefix: str, holder: Mapping[str, Any]) -> Iterator[Slot]:
    for key, value in holder.items():
        if torch.is_tensor(value):
            yield Slot(f"{prefix}{key}", value, holder, key)


def stored_name(key: str, names: Names | None) -> str | None:
    if names is None:
        return key
    return names.get(key, key) if isinstance(names, Mapping) else names(key)


def _target(key: str, tensor: torch.Tensor, source: str, stored: Stored) -> Target:
    if reason := obstacle(tensor):
        raise ValueError(reason)
    dtype = _frameworks.cast_to(stored.dtype, tensor.dtype, _frameworks.torch_dtype)
    shape = tuple(_frameworks.torch_shape(stored.dtype, stored.shape))
    if tuple(tensor.shape) != shape and (tensor.ndim, shape) != (0, (1,)):
        raise ValueError(f"size mismatch: it is {list(tensor.shape)}, but stored as {list(shape)}")
    if dtype is None and "F4" in (stored.dtype, _frameworks.name_of(tensor.dtype)):
        raise ValueError(f"dtype mismatch: it is {tensor.dtype}, but stored as {stored.dtype}")
    own = local(tensor)
    needed = own.storage_offset() * own.element_size() + extent(own)
    if own.numel() and needed > own.untyped_storage().nbytes():
        raise ValueError("its storage has been freed")
    steps = zip(own.shape, own.stride(), strict=True)
    if not own.is_meta and own.numel() and any(size > 1 and not step for size, step in steps):
        raise ValueError("it is expanded, so several of its elements share their memory")
    offsets, sizes = local_box(tensor)
    if tensor.ndim != len(shape) and not sizes:  # A scalar, as old versions of torch stored it.
        offsets, sizes = (0,), (1,)
    if shape != stored.shape:  # One of torch's elements packs several of the last dimension.
        packed = stored.shape[-1] // shape[-1]
        offsets, sizes = (*offsets[:-1], offsets[-1] * packed), (*sizes[:-1], sizes[-1] * packed)
    return Target(key, tensor, source, offsets, sizes, dtype)
