"""Fingerprints the model that a rank has loaded, and notices if its weights change later."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from disagg import MismatchError, RankGroup, fingerprints

from .errors import UnsupportedError

CHECKPOINT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "consolidated.safetensors.index.json",
    "consolidated.safetensors",
)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Weights:
    def __init__(self, model: torch.nn.Module, unquantised: tuple[type, ...], advice: str) -> None:
        """`unquantised` are the engine's methods that keep a weight as loaded. `advice` says how to do without this."""
        self._model = model
        self._advice = advice
        self._plain = list(_plain_weights(model, unquantised))
        self._watched = [weight for _, _, weight in self._plain if not weight.is_inference()]
        self._writes = self._count_writes()
        self._reloaded = False
        if hasattr(model, "load_weights"):
            self._watch_reloads()

    def fingerprints(
        self, stored: dict[str, str], ranks: RankGroup, *, is_quantised: bool, is_offloaded: bool, is_dummy: bool
    ) -> dict[str, str]:
        """Adds those of the weights in memory to the checkpoint's, which are `stored`. Every rank must call this."""
        # An offloaded weight may point at a buffer that other layers use too.
        resident = [] if is_offloaded else self._plain
        loaded = fingerprints.of_weights(_parts(resident), ranks)
        has_experts = any("expert" in name for name, _ in self._model.named_parameters())
        mostly_unread = is_quantised or len(resident) < len(self._plain) or has_experts
        if mostly_unread and not stored and not is_dummy:
            raise UnsupportedError(
                "quantised, offloaded or expert weights unless their safetensors are in the model's folder, unchanged "
                f"since the load; {self._advice}"
            )
        found = loaded | stored
        if bool(loaded) != bool(stored):
            # Peers compare what both have, so two that each have only the other source would compare no weight.
            found["the only source of its weights' fingerprints"] = "the checkpoint" if stored else "memory"
        return found

    def note_reload(self) -> None:
        self._reloaded = True

    def check(self) -> None:
        """Raises if they have changed. It reads no device memory, so it can be called in any step."""
        if self._reloaded or self._count_writes() != self._writes:
            raise MismatchError(f"this server's weights have changed since it started; restart it, or {self._advice}")

    def _count_writes(self) -> int:
        return sum(weight._version for weight in self._watched)

    def _watch_reloads(self) -> None:
        """The engines' loaders write through `.data`, which PyTorch does not count."""
        load_weights: Any = self._model.load_weights

        def watched(*arguments: Any, **named: Any) -> Any:
            self.note_reload()
            return load_weights(*arguments, **named)

        vars(self._model)["load_weights"] = watched


def of_config(config: Any) -> dict[str, str]:
    """The fingerprints of a `ModelConfig`, which both engines have."""
    loading = {"dtype": str(config.dtype), "quantization": str(config.quantization)}
    return fingerprints.of_config(config.hf_text_config.to_dict()) | loading


def folder_of(source: str, files: Iterable[str], cache: str | None = None, revision: str | None = None) -> Path:
    """`source` is a folder, or an id on the hub of which one of `files` has been downloaded."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        with suppress(HFValidationError):
            for name in files:
                file = try_to_load_from_cache(source, name, cache, revision)
                if isinstance(file, str):
                    return Path(file).parent
    return folder


def _plain_weights(
    model: torch.nn.Module, unquantised: tuple[type, ...]
) -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    """Those that every back end keeps as it loaded them. Quantised ones are repacked, and experts move among engines."""
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        is_quantised = method is not None and not isinstance(method, unquantised)
        if is_quantised or "expert" in path:
            continue
        for name, weight in module.named_parameters(recurse=False):
            if name in ("weight", "bias") and weight.dtype in _FLOATS and weight.numel() and not weight.is_meta:
                # A server with LoRA wraps its layers.
                yield f"{path.replace('.base_layer', '')}.{name}", module, weight


def _parts(weights: list[tuple[str, torch.nn.Module, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Splits fused projections, since ranks may share their keys and values but not their queries."""
    for name, module, weight in weights:
        sizes = getattr(module, "output_partition_sizes", [])
        is_fused = weight.ndim > 0 and sum(sizes) == len(weight)
        for part in torch.split(weight, sizes) if is_fused else [weight]:
            yield name, part
