"""Values that are hard to cast, and checkpoints whose casts have one right answer."""

import json
import struct

import numpy as np
import torch

from tests.support.checkpoints import BITS, KIB, Tensor, files_of, header
from tests.support.oracle import CASTABLE

CASTS = ["f32", "f16", "bf16"]
TORCH = {dtype: getattr(torch, name) for dtype, name in CASTABLE.items()}
INFINITY = {"F32": 0x7F80_0000, "F16": 0x7C00, "BF16": 0x7F80}
# For a cast of a tensor that does not start at a multiple of its element size.
LEAST_UNALIGNED_STAGING = 32 * KIB


def hard_values():
    """By dtype: every 16-bit pattern, and F32 values around every point where rounding turns."""
    patterns = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16)
    halves, brains = patterns.view(torch.float16), patterns.view(torch.bfloat16)
    # Half of the way to the next F16: 2**-25 among subnormals, else 12 bits into the significand.
    tiny = (torch.arange(-1024, 1024) + 0.5) * 2.0**-24
    turns = [
        halves.float().view(torch.int32) + 0x1000,
        tiny.view(torch.int32),
        brains.float().view(torch.int32) + 0x8000,
        brains.float().view(torch.int32),
    ]
    seeded = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, 100_003, np.int32)
    words = [turn + step for turn in turns for step in (-1, 0, 1)] + [torch.from_numpy(seeded)]
    return {"F16": halves, "BF16": brains, "F32": torch.cat(words).view(torch.float32)}


def bits_of(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])


def assert_cast(data, source, dtype):
    """The bytes are torch's cast of `source`, except that a NaN may be any NaN."""
    expected = source.to(dtype).flatten()
    got = torch.frombuffer(bytearray(data), dtype=dtype)
    assert torch.equal(got.isnan(), expected.isnan())
    wrong = (bits_of(got) != bits_of(expected)) & ~expected.isnan()
    assert not wrong.any(), f"{source.flatten()[wrong][:4]} became {got[wrong][:4]}"


def write_values(path, tensors, misalignment=0):
    """A file of these torch tensors, in this order."""
    names = {value: key for key, value in TORCH.items()}
    entries = [Tensor(name, names[t.dtype], tuple(t.shape)) for name, t in tensors.items()]
    data = b"".join(bits_of(tensor).numpy().tobytes() for tensor in tensors.values())
    path.write_bytes(header(entries, misalignment) + data)
    return path


def remove_nans(checkpoint):
    """Turns them into infinities, in place."""
    for path in files_of(checkpoint):
        data = bytearray(path.read_bytes())
        start = 8 + struct.unpack_from("<Q", data)[0]
        for entry in json.loads(data[8:start]).values():
            if infinity := INFINITY.get(entry.get("dtype")):
                (begin, end), bits = entry["data_offsets"], BITS[entry["dtype"]]
                words = np.frombuffer(
                    memoryview(data)[start + begin : start + end], f"<u{bits // 8}"
                )
                words[words & infinity == infinity] &= infinity | 1 << (bits - 1)
        path.write_bytes(data)
    return checkpoint


def overflow_warnings(report):
    return [warning for warning in report["warnings"] if "infinite" in warning]
