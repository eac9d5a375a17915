"""A rank group over `torch.distributed`."""

import ctypes
import struct
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._errors import InvalidError, TimeoutError

# A round of agreement fits in this, and so takes one collective.
_FIRST_BYTES = 1024
_LENGTH = struct.Struct("<Q")


class TorchGroup:
    """The ranks of `group`, by default all, as a `RankGroup`.

    It needs a gloo group, so that agreeing never waits for a GPU: `dist.new_group(ranks, backend="gloo")`. Keep the
    engine's other threads off that group. After a timeout or Ctrl-C it stays broken, since the ranks are out of step.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        backend = str(dist.get_backend_config(group))
        if "cpu:" not in backend:
            raise InvalidError(f"a TorchGroup needs a backend for the host, such as gloo, not {backend!r}")
        self._group: Any = dist.group.WORLD if group is None else group
        self._in_step = True
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)

    def all_gather(self, value: bytes, timeout: float) -> list[bytes]:
        """Gives every rank each rank's `value`, in order, within `timeout` seconds."""
        if not self._in_step:
            raise InvalidError("the group is out of step, since an earlier collective did not end")
        self._in_step, deadline = False, time.monotonic() + timeout
        frame = _LENGTH.pack(len(value)) + value
        frames = self._gather(frame[:_FIRST_BYTES], _FIRST_BYTES, deadline)
        ends = [_LENGTH.size + _LENGTH.unpack_from(frame)[0] for frame in frames]
        if max(ends) > _FIRST_BYTES:
            frames = self._gather(frame, max(ends), deadline)
        self._in_step = True
        return [frame[_LENGTH.size : end] for frame, end in zip(frames, ends, strict=True)]

    def _gather(self, value: bytes, length: int, deadline: float) -> list[bytes]:
        ours, everyones = bytearray(value.ljust(length, b"\0")), [bytearray(length) for _ in range(self.size)]
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (ours, *everyones)]
        options = torch._C._distributed_c10d.AllgatherOptions()
        options.timeout = timedelta(seconds=max(deadline - time.monotonic(), 0.001))
        try:
            start, work = time.monotonic(), self._group.allgather([tensors[1:]], tensors[:1], options)
            # Its own wait would not answer Ctrl-C.
            while not work.is_completed():
                time.sleep(min((time.monotonic() - start) / 8, 0.01))
        except BaseException:
            # A gloo group's destructor may wait for the collective, and so hold up the exit. Leak the group.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
            raise
        try:
            work.wait()
        except RuntimeError as cause:
            if time.monotonic() >= deadline - 0.01:
                raise TimeoutError("a rank of the group did not answer in time") from cause
            raise
        return [bytes(buffer) for buffer in everyones]
