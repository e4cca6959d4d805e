"""The tensors that `load_into` offers a module: the stored ones, or a conversion of them."""

from collections.abc import Mapping

import torch

from weightlift import _frameworks
from weightlift._fill import Scan, Stored
from weightlift._lazy.recorder import Recorder
from weightlift._lazy.tensor import Lazy
from weightlift._torch_targets import Target


class Contents:
    """A checkpoint's tensors by name, which a converter may replace with lazy or real ones."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.recorder = Recorder()
        self.tensors: Mapping[str, Stored] = scan.tensors
        self.converted: dict[str, torch.Tensor] = {}
        # The values of what is not stored, such as computed buffers, by the module's own keys.
        self.defaults: dict[str, torch.Tensor] = {}

    def is_stored(self, name: str) -> bool:
        return name not in self.converted

    def whole(self, name: str) -> torch.Tensor:
        return (
            self.recorder.stored(self.scan, name) if self.is_stored(name) else self.converted[name]
        )

    def part(self, target: Target) -> torch.Tensor:
        """The target's box, which is lazy if its source is."""
        box = zip(target.offsets, target.shape, strict=True)
        whole = self.whole(target.source)
        return (
            whole
            if whole.shape == target.shape
            else whole[tuple(slice(at, at + n) for at, n in box)]
        )

    def read(self, target: Target, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Real values of that type. ValueError if the cast overflows, as for the engine's own."""
        if isinstance(values, Lazy):
            values = self.recorder.values(values, "a conversion")
        cast = values.to(dtype)
        may_overflow = cast is not values and dtype.is_floating_point and dtype.itemsize < 8
        if not may_overflow or self.scan.source.reading.allow_overflow or values.is_complex():
            return cast
        if values[~cast.float().isfinite()].double().isfinite().any():
            raise ValueError(
                f"the cast of {target.described} to {_frameworks.name_of(dtype)} makes finite "
                "values infinite; use a wider dtype, or pass allow_overflow=True"
            )
        return cast
