"""From DTensor placements to the box that a rank holds, and back."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch.distributed.tensor.placement_types import Placement, Replicate, Shard, _StridedShard

Box = tuple[tuple[int, ...], tuple[int, ...]]  # Offsets and shape.


def box_of(
    shape: Sequence[int],
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
    coordinate: Sequence[int],
) -> Box:
    """The local shard's place in the whole tensor. Raises ValueError if it is not one box."""
    held = [[range(size)] for size in shape]  # Of each dimension, the runs of indexes in order.
    for axis, parts in _cuts(placements, mesh_shape):
        placement, chunks, index = placements[axis], mesh_shape[axis], coordinate[axis]
        runs = held[placement.dim]
        whole = range(sum(map(len, runs)))
        kept = [_chunk(_chunk(whole, parts, part), chunks, index) for part in range(parts)]
        held[placement.dim] = [run for positions in kept for run in _select(runs, positions)]
    sizes = tuple(sum(map(len, runs)) for runs in held)
    if 0 in sizes:
        return (0,) * len(sizes), sizes
    if any(a.stop != b.start for runs in held for a, b in itertools.pairwise(runs)):
        raise ValueError(f"its local shard under {tuple(placements)} is not one box of the tensor")
    return tuple(runs[0].start for runs in held), sizes


def _cuts(placements: Sequence[Placement], mesh_shape: Sequence[int]) -> list[tuple[int, int]]:
    """The axes in the order in which they cut, and of how many parts each takes a chunk."""
    cuts: list[tuple[int, int]] = []
    for axis, placement in reversed(list(enumerate(placements))):
        if type(placement) is Replicate:
            continue
        if type(placement) not in (Shard, _StridedShard):
            raise ValueError(f"its placement {placement!r} is neither Shard nor Replicate")
        parts = placement.split_factor if type(placement) is _StridedShard else 1
        # FSDP2 says with a stride that later axes have cut first. Where the chunks are uneven, that
        # is not the same as taking a chunk of each part.
        ahead, position = 1, 0
        while ahead < parts and position < len(cuts):
            other = cuts[position][0]
            ahead *= mesh_shape[other] if placements[other].dim == placement.dim else 1
            position += 1
        if ahead == parts:
            cuts.insert(position, (axis, 1))
        else:
            cuts.insert(0, (axis, parts))
    return cuts


def placements_for(
    shape: Sequence[int], mesh_shape: Sequence[int], boxes: Sequence[Box]
) -> list[Placement] | None:
    """The plainest placements that give these boxes, which are in the mesh's row-major order."""
    wanted = [((0,) * len(sizes) if 0 in sizes else at, sizes) for at, sizes in boxes]
    coordinates = list(itertools.product(*map(range, mesh_shape)))

    def fit(placements: Sequence[Placement]) -> bool:
        try:
            return all(
                box_of(shape, placements, mesh_shape, coordinate) == box
                for coordinate, box in zip(coordinates, wanted, strict=True)
            )
        except ValueError:
            return False

    return next(filter(fit, _candidates(len(shape), mesh_shape)), None)


def _candidates(dims: int, mesh_shape: Sequence[int]) -> Iterator[list[Placement]]:
    """Every choice of a dimension for each axis, with the axes cutting in every order."""
    axes = range(len(mesh_shape))
    for turns in itertools.permutations(axes):
        for cuts in itertools.product([None, *range(dims)], repeat=len(axes)):
            placements = []
            for axis, dim in enumerate(cuts):
                parts = math.prod(
                    mesh_shape[later]
                    for later in axes[axis + 1 :]
                    if cuts[later] == dim and turns[later] < turns[axis]
                )
                if dim is None:
                    placements.append(Replicate())
                elif parts == 1:
                    placements.append(Shard(dim))
                else:
                    placements.append(_StridedShard(dim, split_factor=parts))
            yield placements


def _chunk(whole: range, chunks: int, index: int) -> range:
    """As torch.chunk cuts, with empty chunks at the end."""
    size = -(-len(whole) // chunks)
    return whole[index * size : (index + 1) * size]


def _select(runs: Sequence[range], positions: range) -> Iterator[range]:
    """The part of `runs`, laid end to end, that is at `positions`."""
    passed = 0
    for run in runs:
        if part := run[max(0, positions.start - passed) : max(0, positions.stop - passed)]:
            yield part
        passed += len(run)
