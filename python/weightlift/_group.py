"""Processes that take steps together, so that an error on one is raised on all."""

import builtins
import json
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from weightlift import _interrupts

T = TypeVar("T")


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


def share(
    group: Group, step: Callable[[], Any], undo: Callable[[], None] = lambda: None
) -> list[Any]:
    """Every rank's result of `step`, which is fit for JSON. An error on one is raised on all.

    A rank that fails calls `undo` before it waits for the others.
    """
    if group.size == 1:
        return [step()]
    error: BaseException | None = None
    try:
        with _interrupts.allowed():
            word = {"result": step()}
    except BaseException as caught:  # Also Ctrl-C, or the others would wait for this rank.
        error = caught
        kind = next(cls for cls in type(caught).__mro__ if cls.__module__ == "builtins")
        word = {"error": kind.__name__, "message": str(caught) or type(caught).__name__}
        undo()
    words = [json.loads(data) for data in group.all_gather(json.dumps(word).encode())]
    # Rank 0 comes last: as the coordinator, it also fails whenever another does.
    failed = [rank for rank in [*range(1, group.size), 0] if "error" in words[rank]]
    if 0 in failed and words[0]["error"] != "TimeoutError":
        # It did not wait for those that could not reach it, so they have only its failure to tell.
        failed = [rank for rank in failed if rank == 0 or words[rank]["error"] != "ConnectionError"]
    if error is not None and group.rank in failed:
        raise error
    for rank in failed:
        raise _rebuilt(words[rank]["error"], f"rank {rank} failed: {words[rank]['message']}")
    return [word["result"] for word in words]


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
    return error if isinstance(error, Exception) else RuntimeError(message)
