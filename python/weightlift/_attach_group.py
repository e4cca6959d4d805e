"""Sees to it that the ranks of a group hold one version of a model."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from weightlift import _group, _interrupts

if TYPE_CHECKING:
    from weightlift import Attachment

# For the processes of a JAX mesh to come, as in `to_global`.
WAIT_SECONDS = 300


def ranks_of(group: object, timeout: float | None) -> _group.Group:
    """Imports only a framework that the caller has imported."""
    jax, dist = sys.modules.get("jax"), sys.modules.get("torch.distributed")
    if jax is not None and isinstance(group, jax.sharding.Mesh):
        from weightlift import _jax_group

        return _jax_group.owners(group.devices.flat, WAIT_SECONDS if timeout is None else timeout)
    if dist is None:
        raise TypeError(
            "`group` must be a torch ProcessGroup or DeviceMesh, or a JAX Mesh, "
            f"not {type(group).__name__}"
        )
    from weightlift import _torch_group

    of_torch: Any = group
    if isinstance(group, dist.DeviceMesh):
        return _torch_group.OfMesh(of_torch)
    return _torch_group.OfProcesses(of_torch)


def attach_together(
    group: _group.Group, pinned: Callable[[], int], attach: Callable[[int], Attachment]
) -> Attachment:
    """This rank's attachment to the version that any rank has `pinned`, or else to the newest.

    All ask at once. Around a commit, those that got an older version, or none, ask again for the
    highest that any rank got.
    """
    held: Attachment | None = None
    missing: FileNotFoundError | None = None

    def release() -> None:
        nonlocal held
        if held is not None:
            held.close()
        held = None

    def start() -> dict[str, Any] | None:
        nonlocal held, missing
        try:
            held = attach(max(pins, default=0))
        except FileNotFoundError as error:
            if pins:
                raise
            missing = error
            return None
        return identify(held)

    def catch_up() -> dict[str, Any]:
        nonlocal held
        if held is None or held.version < highest:
            release()
            held = _at_least(attach, highest)
        return identify(held)

    try:
        with _interrupts.deferred(group.size):
            if len(pins := sorted(set(_group.share(group, pinned)) - {0})) > 1:
                raise ValueError(f"the ranks pin the versions {pins}; give all the same, or none")
            ranks = _group.share(group, start, release)
            if missing is not None and not any(ranks):
                raise missing
            while len(versions := {rank["version"] if rank else 0 for rank in ranks}) > 1:
                highest = max(versions)
                ranks = _group.share(group, catch_up, release)
            check_one_model(ranks)
    except BaseException:
        release()  # Or the traceback would keep the lease.
        raise
    assert held is not None
    return held


def _at_least(attach: Callable[[int], Attachment], version: int) -> Attachment:
    try:
        return attach(version)
    except FileNotFoundError:
        # Yet another commit may have displaced it.
        if (newest := attach(0)).version >= version:
            return newest
        newest.close()
        raise


def identify(attachment: Attachment) -> dict[str, Any]:
    """What `check_one_model` needs, fit for JSON."""
    return {
        "name": attachment.name,
        "version": attachment.version,
        "weights": attachment._weights_id,
        "device": attachment.global_device,
        "devices": math.prod(attachment.mesh.values()),
    }


def check_one_model(attachments: Sequence[dict[str, Any]]) -> None:
    """ValueError if they are of different models or versions, or are parts of different loads."""
    if len(models := sorted({f"version {a['version']} of {a['name']}" for a in attachments})) > 1:
        raise ValueError(
            f"the attachments are to {' and '.join(models)}; attach to one name, "
            "with group= or with one version"
        )
    # Each service or job numbers its own versions. Hosts may load whole copies of their own.
    loads = defaultdict(set)
    for one in attachments:
        loads[one["weights"], one["devices"]].add(one["device"])
    if len(loads) > 1 and any(len(seen) < devices for (_, devices), seen in loads.items()):
        raise ValueError(
            f"the attachments are parts of {len(loads)} loads with different files or options, "
            f"each called {models[0]}; attach all ranks to the workers of one service or job"
        )
