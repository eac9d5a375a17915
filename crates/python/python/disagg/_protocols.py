"""What disagg takes from other libraries and from the engine."""

from typing import Any, Literal, Protocol, TypeAlias

DType: TypeAlias = Literal["bf16", "fp16", "fp32", "fp8", "fp8_e5m2", "nvfp4", "fp8_ds_mla", "byte"]


class ForeignDType(Protocol):
    """A dtype of PyTorch's or NumPy's."""

    @property
    def itemsize(self) -> int: ...


DTypeLike: TypeAlias = DType | str | ForeignDType
"""One of our names, another library's such as "bfloat16" or "fp8_e4m3", or a dtype such as `torch.bfloat16`."""

After: TypeAlias = object
"""A CUDA event or stream of PyTorch's or CuPy's, or a `Signal`."""


class SupportsDLPack(Protocol):
    """A tensor of PyTorch's, CuPy's or NumPy's, among others."""

    def __dlpack__(self) -> Any: ...

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class RankGroup(Protocol):
    """The ranks of one instance, and one collective among them, which is called on the caller's own thread."""

    @property
    def rank(self) -> int:
        """This rank's number."""

    @property
    def size(self) -> int:
        """How many ranks there are."""

    def all_gather(self, value: bytes, timeout: float, /) -> list[bytes]:
        """Gives every rank each rank's `value`, in order. Raises if one has not called within `timeout` seconds."""
