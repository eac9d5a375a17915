"""Carries a request's row of each of SGLang's metadata arrays, such as its first token, in the transfer's aux."""

from typing import Any

import msgspec
import torch

from disagg import Aux, MismatchError
from disagg._plugins.errors import refuse

_MOST_BYTES = 1 << 20
# Only a draft reads these, and the model checks all that a draft proposes. So one side may run without a draft.
_FOR_THE_DRAFT = "output_hidden_states"


class AuxRows:
    def __init__(self, buffers: Any) -> None:
        moved = buffers.get_buf_infos()[0]
        tensors = {name: value for name, value in vars(buffers).items() if isinstance(value, torch.Tensor)}
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() in moved}
        refuse({"metadata in a GPU's memory": not all(tensor.is_cpu for tensor in tensors.values())})
        self._arrays = {name: tensor.view(torch.uint8).numpy() for name, tensor in tensors.items()}
        size = len(self._encode(0))
        refuse({f"{size} bytes of metadata for each request, as {_MOST_BYTES} is the most": size > _MOST_BYTES})

    def read(self, row: int) -> Aux:
        return Aux(user=self._encode(row))

    def write(self, row: int, aux: Aux) -> None:
        """It writes nothing unless all of it fits."""
        try:
            rows = msgspec.msgpack.decode(aux.user, type=dict[str, bytes])
        except msgspec.DecodeError as cause:
            raise MismatchError("the prefill's metadata is not SGLang's") from cause
        draft_bytes = self._arrays[_FOR_THE_DRAFT].shape[1]
        if len(rows.get(_FOR_THE_DRAFT, b"")) != draft_bytes:
            rows[_FOR_THE_DRAFT] = bytes(draft_bytes)
        for name in sorted(rows.keys() | self._arrays.keys()):
            theirs = len(rows.get(name, b""))
            ours = self._arrays[name].shape[1] if name in self._arrays else 0
            if theirs != ours:
                raise MismatchError(f"the metadata {name!r} has {theirs} bytes on the prefill, and {ours} here")
        for name, array in self._arrays.items():
            array[row] = memoryview(rows[name])

    def _encode(self, row: int) -> bytes:
        return msgspec.msgpack.encode({name: array[row].data for name, array in self._arrays.items()})
