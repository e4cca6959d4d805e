"""Seeded `load_weights` functions that mix views, casts, copies, reads and changes in place."""

import math
import random

import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
SHAPES = [(), (0, 3), (1,), (768,), (24, 128), (24, 128), (6, 8, 64), (4, 1, 3, 96), (128, 96)]


def random_state():
    generator = torch.Generator().manual_seed(0)
    return {
        f"{index} {dtype}": (9 * torch.randn(shape, generator=generator)).to(dtype)
        for index, shape in enumerate(SHAPES)
        for dtype in [*FLOATS, torch.int32]
    }


def _slice(rng, tensor):
    dim = rng.randrange(tensor.ndim)
    size = tensor.shape[dim]
    start = rng.choice([0, size // 2, rng.randint(0, size)])
    stop = rng.choice([size, size, rng.randint(start, size)])
    return tensor[(slice(None),) * dim + (slice(start, stop, rng.choice([1, 1, 1, 2])),)]


def _regroup(rng, tensor):
    factor = rng.choice([n for n in (1, 2, 3, 4, 8) if tensor.numel() % n == 0])
    return tensor.reshape(factor, tensor.numel() // factor)


def _step(rng, tensor, others):
    if tensor.ndim == 0 or tensor.ndim > 4 or not tensor.numel():
        return tensor.reshape(tensor.numel())
    alike = [one for one in others if one.shape == tensor.shape] or [tensor]
    dim = rng.randrange(tensor.ndim)
    steps = [
        *[lambda: _slice(rng, tensor)] * 4,
        lambda: _regroup(rng, tensor),
        lambda: tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim)),
        lambda: rng.choice(tensor.chunk(3, dim)),
        lambda: tensor.select(dim, rng.randrange(tensor.shape[dim])),
        lambda: tensor.unsqueeze(dim).expand(
            *[-1] * dim, rng.choice([1, 1, 2]), *tensor.shape[dim:]
        ),
        lambda: tensor.to(rng.choice([*FLOATS, *FLOATS, torch.float64])),
        rng.choice([tensor.contiguous, tensor.clone, tensor.detach, tensor.flatten]),
        lambda: rng.choice([torch.cat, torch.stack])([tensor, rng.choice(alike)], dim),
    ]
    return rng.choice(steps)()


def _place(rng, arena, shape):
    """A view of that shape, with gaps and in any order, which may overlap earlier ones."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    outer = [shape[dim] + rng.choice([0, 0, 0, 5]) for dim in order]
    size = math.prod(outer)
    if size > len(arena):
        arena = arena.new_zeros(size)
    start = rng.choice([0, rng.randint(0, len(arena) - size)])
    whole = arena[start : start + size].view(outer)
    turned = whole.permute([list(order).index(dim) for dim in range(len(shape))])
    return turned[tuple(slice(0, n) for n in shape)]


def random_loader(seed):
    def load_weights(weights):
        rng = random.Random(seed)
        arenas = [
            torch.zeros(rng.choice([20_000, 200_000]), dtype=dtype)
            for dtype in [*FLOATS, torch.int32]
        ]
        results, held, filled = [*arenas], [], []
        for _, tensor in weights:
            if rng.random() < 0.5:
                continue
            held.append(tensor)
            for _ in range(rng.randint(1, 3)):
                value = rng.choice([tensor, rng.choice(held)])
                for _ in range(rng.randint(0, 4)):
                    value = _step(rng, value, held)
                roll = rng.random()
                if roll < 0.65:
                    same = [one for one in arenas if one.dtype == value.dtype]
                    into = _place(rng, rng.choice(arenas[:3] + 3 * same), value.shape)
                    filled.append(into.copy_(value))
                    results.append(into)
                elif roll < 0.72:
                    results.append(value.double().sum())
                elif roll < 0.78:
                    results.append(value)
                elif roll < 0.86:
                    held.append(value)
                elif roll < 0.9 and 0 not in value.stride():
                    value.neg_()
                elif filled:
                    earlier = rng.choice(filled)
                    results.append(rng.choice([earlier.neg_, earlier.zero_, earlier.clone])())
        return results

    return load_weights
