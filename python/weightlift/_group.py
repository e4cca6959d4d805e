"""Processes that take steps together, so that an error on one is raised on all."""

import builtins
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from weightlift import _interrupts

T = TypeVar("T")

_REPORTED = "_weightlift_reported"
_SECONDARY = "_weightlift_secondary"
_UNREACHED = "cannot reach rank 0"


class Group(Protocol):
    """The processes that load together. They make the same calls here, in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def landmark(self) -> str | None:
        """A host that all of them reach, if one is known."""

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, by rank."""


class Alone:
    """The group of just this process."""

    rank, size, landmark = 0, 1, None

    def all_gather(self, data: bytes) -> list[bytes]:
        return [data]


class Attached(NamedTuple):
    """The result of a step that has bytes to share, beside a value that is fit for JSON."""

    value: Any
    data: bytes


def share(
    group: Group, step: Callable[[], Any], undo: Callable[[], None] = lambda: None
) -> list[Any]:
    """Every rank's result of `step`: fit for JSON, or Attached. An error on one is raised on all.

    A rank that fails calls `undo` before it waits for the others. This is one collective step.
    """
    if group.size == 1:
        return [step()]
    error: BaseException | None = None
    try:
        with _interrupts.allowed():
            result = step()
        word = {"attached": result.value} if isinstance(result, Attached) else {"result": result}
    except BaseException as caught:  # Also Ctrl-C, or the others would wait for this rank.
        error = caught
        kind = next(cls for cls in type(caught).__mro__ if cls.__module__ == "builtins")
        word = {"error": kind.__name__, "message": str(caught) or type(caught).__name__}
        word["secondary"] = hasattr(caught, _SECONDARY)
        undo()
    own = json.dumps(word).encode() + b"\n" + (result.data if "attached" in word else b"")
    parts = [data.partition(b"\n") for data in group.all_gather(own)]
    words = [json.loads(text) for text, _, _ in parts]
    failed = _causes(words)
    if error is not None and group.rank in failed:
        raise error
    for rank in failed:
        raise _rebuilt(words[rank]["error"], f"rank {rank} failed: {words[rank]['message']}")
    return [
        Attached(word["attached"], data) if "attached" in word else word["result"]
        for word, (_, _, data) in zip(words, parts, strict=True)
    ]


def mark_secondary(error: BaseException) -> None:
    """`share` raises this one only if no rank has a cause of its own.

    It is for a rank that was told of a failure, or has lost the others.
    """
    setattr(error, _SECONDARY, True)


def is_reported(error: BaseException) -> bool:
    """Whether `share` has raised this for an error on another rank."""
    return hasattr(error, _REPORTED)


def _causes(words: Sequence[Mapping[str, Any]]) -> list[int]:
    """The ranks that have failed by themselves, the likeliest cause first."""
    # Rank 0 comes last: as the coordinator, it also fails whenever another does.
    failed = [rank for rank in [*range(1, len(words)), 0] if "error" in words[rank]]
    causes = [rank for rank in failed if not words[rank]["secondary"]]
    unreached = [rank for rank in failed if _UNREACHED in words[rank]["message"]]
    if causes == [0] and words[0]["error"] == "TimeoutError":
        return unreached + causes  # Rank 0 waited for them in vain.
    return causes or sorted(failed)


def agree(group: Group, step: Callable[[], T]) -> T:
    """This rank's result of `step`. An error on one rank is raised on all."""
    results: list[T] = []
    share(group, lambda: results.append(step()))
    return results[0]


def meet(group: Group) -> None:
    """Returns once all have come, so that a limit on that wait is not spent on anyone's work."""
    share(group, lambda: None)


def _rebuilt(kind: str, message: str) -> Exception:
    try:
        error = getattr(builtins, kind)(message)
    except TypeError:  # Its constructor takes more than a message.
        error = None
    rebuilt = error if isinstance(error, Exception) else RuntimeError(message)
    setattr(rebuilt, _REPORTED, True)
    return rebuilt
