"""Tells LoRA adapters apart by what they hold, since a name may stand for other weights on another server."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path

from vllm.lora.request import LoRARequest

from disagg._plugins.weights import folder_of

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_SCALING_KEYS = ("r", "lora_alpha", "use_rslora")
_MAX_REMEMBERED = 4096


class Adapters:
    def __init__(self) -> None:
        self._first_seen: dict[int, str] = {}

    def fingerprint(self, adapter: LoRARequest) -> tuple[str, str]:
        """The adapter as it was first seen, and as it is now.

        A scheduler is not told whether its workers have read changed files again, so both must match the peer's.
        """
        now = _digest(adapter.lora_path) or adapter.lora_name
        if adapter.lora_int_id not in self._first_seen and len(self._first_seen) == _MAX_REMEMBERED:
            del self._first_seen[next(iter(self._first_seen))]
        return self._first_seen.setdefault(adapter.lora_int_id, now), now


def _digest(source: str) -> str | None:
    """`None` if the adapter has no files here."""
    try:
        folder = folder_of(source, _WEIGHT_FILES)
        weights = next(folder / name for name in _WEIGHT_FILES if (folder / name).exists())
        config = folder / "adapter_config.json"
        versions = tuple((status.st_ino, status.st_ctime_ns) for status in (config.stat(), weights.stat()))
        return _read(config, weights, versions)
    except (OSError, ValueError, TypeError, AttributeError, StopIteration):
        return None


@lru_cache(_MAX_REMEMBERED)
def _read(config: Path, weights: Path, _versions: object) -> str:
    keys = json.loads(config.read_bytes())
    digest = hashlib.sha256(ascii([float(keys.get(key) or 0) for key in _SCALING_KEYS]).encode())
    with weights.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
