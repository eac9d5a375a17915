"""The terms in which a plug-in describes an engine's cache."""

from dataclasses import asdict, dataclass

import torch

from disagg import Buffer, DType


@dataclass(frozen=True)
class Life:
    """Which tokens a layer keeps, in `Buffer`'s terms."""

    window: int | None = None
    chunk: int | None = None
    compress: int | None = None
    per_request: bool = False


@dataclass(frozen=True)
class Part:
    """One buffer of a layer."""

    role: str
    """It says all that both sides must share to read the bytes alike."""
    dtype: DType
    heads: int
    """In the whole model."""
    values: int

    def buffer(self, layer: int, life: Life, is_draft: bool) -> Buffer:
        """A draft may run on one side alone."""
        return Buffer(layer, self.role, self.dtype, self.values, heads=self.heads, optional=is_draft, **asdict(life))


@dataclass(frozen=True)
class View:
    """Where one part lies on this rank."""

    part: Part
    tensor: torch.Tensor
    axes: str
    opaque: bool = False


def runs_of(numbers: list[int]) -> list[range]:
    """Joins consecutive numbers, such as those of layers, into ranges."""
    runs: list[range] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs
