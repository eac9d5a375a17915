"""Finds the ordinals and handles in PyTorch's and CuPy's objects, without importing either."""

import re
import sys
from typing import Any

from ._errors import InvalidError


def _is(thing: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(thing, tuple(getattr(loaded, name, ()) for name in classes))


def _is_cupy_stream(thing: object) -> bool:
    return _is(thing, "cupy.cuda", "Stream", "ExternalStream")


def gpu_of(device: Any) -> int | None:
    """The CUDA ordinal, or None for the host."""
    if _is(device, "cupy.cuda", "Device"):
        return int(device.id)
    name = str(device).strip().lower()
    if name == "cpu":
        return None
    if name == "cuda":
        torch = sys.modules.get("torch")
        return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
    if named := re.fullmatch(r"cuda:([0-9]{1,4})", name):
        return int(named[1])
    raise InvalidError(f"{device!r} is no device; use 'cpu' or 'cuda:N'")


def stream_of(stream: Any) -> int:
    """The `cudaStream_t`."""
    if _is(stream, "torch.cuda", "Stream"):
        return int(stream.cuda_stream)
    if _is_cupy_stream(stream):
        return int(stream.ptr)
    raise TypeError(f"a {type(stream).__name__} is no CUDA stream of PyTorch's or CuPy's")


def event_of(after: Any) -> tuple[int, int, object]:
    """The GPU, the `cudaEvent_t` and its owner. A stream gives an event that follows its work so far."""
    if _is(after, "torch.cuda", "Stream"):
        after = after.record_event()
    elif _is_cupy_stream(after):
        after = after.record()

    if _is(after, "torch.cuda", "Event"):
        if not after.cuda_event:
            raise InvalidError("the event has not been recorded")
        return after.device.index, after.cuda_event, after
    if _is(after, "cupy.cuda", "Event"):
        return sys.modules["cupy.cuda"].get_device_id(), after.ptr, after
    raise TypeError(
        f"`after` takes a Signal, or PyTorch's or CuPy's CUDA event or stream, not a {type(after).__name__}"
    )
