"""The trainer's end."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from weightlift import (
    _engine,
    _fill,
    _group,
    _interrupts,
    _network,
    _save,
    _torch_group,
    _torch_save,
)
from weightlift._service import Client, Published


class Publisher:
    """Offers versions of a model's weights to subscribers, which it never waits for.

    All ranks of `group` make one, and call `publish` together. Rank 0 coordinates.

    Args:
        keep: How many versions stay in host memory, of which a delta needs 2.
        client: Each version is instead loaded by this service, with `options` for `Client.load`,
            such as `name`, `hosts` and `layout`. Its workers need `--allow published://`.

    Attributes:
        address: For `Subscriber`. Whoever has it can read the weights.
    """

    def __init__(
        self,
        group: torch.distributed.ProcessGroup | None = None,
        *,
        keep: int = 2,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        ranks = self._ranks = _group.Alone() if group is None else _torch_group.OfProcesses(group)
        self._client, self._options, self._lock = client, options, threading.Lock()
        ip = ""

        def survey() -> _network.View:
            nonlocal ip
            if keep < 2:
                raise ValueError(f"`keep` must be at least 2, not {keep}")
            if options and client is None:
                raise TypeError(f"Publisher takes `{next(iter(options))}` only with a `client`")
            if client is not None and "name" not in options:
                raise TypeError("a Publisher with a `client` needs the model's `name`")
            ip = _network.for_strangers(ranks.landmark)
            return _network.survey()

        session = _fill.Session(ranks)
        try:
            with _interrupts.deferred(ranks.size):
                networks = _group.share(ranks, survey)
                session.connect(_group.share(ranks, lambda: session.open(networks)))
                _group.share(ranks, session.check)
            if len({view["stack"] for view in networks}) > 1:
                ip = _network.choose(networks, ranks.rank, ranks.landmark)
            tls = not all(view["insecure"] for view in networks)
            self._engine = _engine.Publisher(session.job, ip, tls, keep)
        finally:
            session.close()  # The publisher holds it on.
        self.address: str = self._engine.address()

    def publish(self, module_or_state_dict: torch.nn.Module | Mapping[str, Any]) -> int:
        """Copies this rank's shards to host memory, after which they may change.

        The names are those that `save` would give. Returns the version, which counts from 1. With a
        client it returns the service's, once that is resident. An error is raised on every rank.
        """
        leads = self._ranks.rank == 0 and self._client is not None
        return self._publish(lambda: _torch_save.contents_of(module_or_state_dict, "", leads))

    def _publish(self, collect: Callable[[], _save.Contents]) -> int:
        with self._lock:
            try:
                with torch.no_grad():
                    contents = collect()
            except BaseException as error:
                with contextlib.suppress(ValueError, ConnectionError):  # Tells the others.
                    self._engine.publish([], "", str(error) or type(error).__name__)
                raise
            config = contents.companions.get("config.json", "")
            version, path = self._engine.publish(contents.tensors, config, "")
            if (client := self._client) is None:
                return version

            def load() -> int | None:
                if self._ranks.rank > 0:
                    return None
                return int(client.load(Published(path, self.address), **self._options)["version"])

            return int(_group.share(self._ranks, load)[0])

    def close(self) -> None:
        """Frees the versions. Subscribers that are waiting or fetching get a ConnectionError."""
        self._engine.close()

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
