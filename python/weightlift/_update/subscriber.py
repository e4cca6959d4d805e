"""A running model's end."""

from __future__ import annotations

import contextlib
import json
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from weightlift import _engine, _group, _interrupts, _network, _torch_group
from weightlift._torch_targets import Names
from weightlift._torch_writes import undefined_on_failure
from weightlift._update import targets
from weightlift._update.slices import Slices, Version

Target: TypeAlias = "torch.nn.Module | Mapping[str, Any] | targets.LoadWeights | targets.Rehearsed"


class Subscriber:
    """Writes a publisher's versions into a model's own memory, and relays them to others.

    All ranks of `group` make one, and call it together. They get the same version, each its own
    slices, and an error on one is raised on all.

    Args:
        address: The publisher's.
        allow_overflow: Accept a cast that makes finite values infinite.

    Attributes:
        version: The one that was last committed. None before that, and after a commit that failed.
        report: This rank's last stage: the `bytes` of its slices, of which `whole_bytes`,
            `delta_bytes`, `unchanged_bytes` and `relayed_bytes`, and `received_bytes` on the wire.
    """

    def __init__(
        self,
        address: str,
        group: torch.distributed.ProcessGroup | None = None,
        *,
        allow_overflow: bool = False,
    ) -> None:
        self._ranks = _group.Alone() if group is None else _torch_group.OfProcesses(group)
        self._allow_overflow = allow_overflow
        self._lock = threading.Lock()
        self._slices: Slices | None = None
        self._plan: tuple[Any, Any, targets.Plan] | None = None  # With its target and options.
        self._is_staged = False
        self.version: int | None = None
        self.report: dict[str, int] = {}

        def listen() -> _engine.Subscriber:
            ip = _network.for_strangers(_host_of(address))
            return _engine.Subscriber(address, ip, self._ranks.rank)

        self._engine = _group.agree(self._ranks, listen)

    def update(
        self,
        target: Target,
        version: int | None = None,
        timeout: float | None = None,
        *,
        strict: bool = True,
        names: Names | None = None,
    ) -> int:
        """`stage`, and then `commit`."""
        self.stage(target, version, timeout, strict=strict, names=names)
        return self.commit()

    def stage(
        self,
        target: Target,
        version: int | None = None,
        timeout: float | None = None,
        *,
        strict: bool = True,
        names: Names | None = None,
    ) -> int:
        """Fetches and checks a version in host memory, and returns its number. Nothing is written.

        Args:
            target: A module or a state dict as for `load_into`, or a function as for `load_with`.
            version: By default the newest, once that is later than the one that was committed.
            timeout: The most seconds to wait for it to be published.
            strict, names: As for `load_into`.

        Raises:
            TimeoutError: It was not published in time.
            FileNotFoundError: The publisher no longer keeps that `version`.
            ConnectionError: The publisher has ended, or has been silent for some seconds.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._alone(), _interrupts.deferred(self._ranks.size):
            self._is_staged = False
            while not self._is_staged:
                number = self._try_to_stage(target, version, deadline, (strict, names))
            return number

    def commit(self) -> int:
        """Writes the staged version into the target, which nothing may use meanwhile.

        The writes follow the work queued on the current CUDA stream. If an error says that the
        contents are undefined, do not serve until an update has succeeded.
        """

        def check() -> None:
            if not self._is_staged or self._plan is None:
                raise RuntimeError("no version is staged; call `stage` first")
            self._plan[2].check_memory()

        with self._alone(), _interrupts.deferred(self._ranks.size), torch.no_grad():
            _group.share(self._ranks, check)
            assert self._plan is not None
            assert self._slices is not None
            self._is_staged, self.version = False, None
            with undefined_on_failure(lambda error: True):
                _group.share(self._ranks, self._plan[2].write)
            self.version = self._slices.version.number
            return self.version

    def close(self) -> None:
        """Frees its copy of the slices. Those that it was relaying to turn elsewhere."""
        self._engine.close()
        self._slices, self._plan, self._is_staged = None, None, False

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("another thread is staging or committing with this Subscriber")
        try:
            yield
        finally:
            self._lock.release()

    def _try_to_stage(
        self, target: Target, pin: int | None, deadline: float, options: tuple[bool, Names | None]
    ) -> int:
        """It may find that the version has been dropped meanwhile."""
        found = self._slices.version if self._slices else None

        def wait(number: int, exactly: bool) -> int:
            nonlocal found
            seconds = max(deadline - time.monotonic(), 0)
            found = Version(*self._engine.wait(number, exactly, seconds, found and found.found))
            return found.number

        def first() -> tuple[int | None, int]:
            if pin is not None and pin < 1:
                raise ValueError(f"versions count from 1, so there is no version {pin}")
            return pin, wait(pin or (self.version or 0) + 1, exactly=pin is not None)

        pins, numbers = zip(*_group.share(self._ranks, first), strict=True)
        if len(set(pins)) > 1:
            raise ValueError(f"the ranks ask for the versions {list(pins)}; give all the same")
        number: int = max(numbers)

        def fetch() -> bool:
            try:
                if numbers[self._ranks.rank] != number:
                    wait(number, exactly=True)
                assert found is not None
                with torch.no_grad():
                    self._fetch(target, found, options)
            except FileNotFoundError:
                if pin is not None or wait(number, exactly=False) == number:
                    raise
                return False
            return True

        self._is_staged = all(_group.share(self._ranks, fetch))
        return number

    def _fetch(self, target: Target, version: Version, options: tuple[bool, Names | None]) -> None:
        if self._slices is None or self._slices.version.layout != version.layout:
            self._slices = self._plan = None
            self._slices = Slices(version, self._allow_overflow)
        slices = self._slices
        slices.version, slices.is_fetched = version, False
        last, self._plan = self._plan, None
        if last and _is_same(last[0], target) and last[1] == options and last[2].can_repeat():
            plan = last[2]
            if slices.missed:
                slices.want(plan.wanted())
        else:
            del last
            slices.missed.clear()
            plan = targets.plan_for(target, slices, *options)
            slices.want(plan.wanted())
        self._plan = target, options, plan
        self.report = {key: int(n) for key, n in json.loads(slices.fetch(self._engine)).items()}
        plan.check_values()


def _is_same(one: Any, other: Any) -> bool:
    """A bound method is made anew each time that it is looked up."""
    return one is other or (callable(one) and not isinstance(one, Mapping) and bool(one == other))


def _host_of(address: str) -> str | None:
    """The engine refuses an address that has none."""
    if not isinstance(address, str):
        raise TypeError(f"expected a Publisher's `address`, not {type(address).__name__}")
    match = re.search(r",\[?([\w.:]+)\]?:\d+,", address)
    return match and match[1]
