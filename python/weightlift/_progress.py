"""Tells a caller's callback or progress bar how far a load has come."""

from collections.abc import Callable
from typing import Any, Protocol


class Bar(Protocol):
    """Such as a tqdm."""

    total: Any

    def update(self, n: Any, /) -> object: ...


Progress = Callable[[int], object] | Bar


class Meter:
    """Passes on the bytes that are new since the last call. They add up to `total`."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._total, self._told = total, 0
        if callable(progress):
            self._update = progress
        elif hasattr(progress, "update"):
            progress.total = total
            self._update = progress.update
        else:
            raise TypeError(
                f"`progress` must be a function or a tqdm, not {type(progress).__name__}"
            )

    def add(self, size: int) -> None:
        if size > 0:
            self._told += size
            self._update(size)

    def reach(self, share: float) -> None:
        """`share` is from 0 to 1."""
        self.add((self._total if share >= 1 else int(share * self._total)) - self._told)
