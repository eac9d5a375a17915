"""Fingerprints of what a PyTorch engine has loaded, for `Model.with_fingerprints`.

There is one for each key of the config and for each kind of weight, such as `layers.*.mlp.down_proj.weight`. Peers
compare those that both have. So a refusal says what differs, and weights that only one side can read do no harm.
"""

import hashlib
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ._protocols import RankGroup

__all__ = ["of_checkpoint", "of_config", "of_weights"]

_log = logging.getLogger(__name__)

_GATHER_SECONDS = 600

# Where a config came from, and what it says of training, sampling, storage or a draft. `of_weights` sees the types.
_INERT_KEYS = re.compile(
    r"""_.*|.*name_or_path|(transformers|unsloth)_version|architectures|auto_map|transformers\.js_config|(torch_)?dtype|use_cache
    |.*_token_ids?|.*dropout.*|.*_pdrop|init.*_(range|std)|output_(attentions|hidden_states|router_logits)
    |return_dict|id2label|label2id|problem_type
    |task_specific_params|summary_.*|.*_loss_coef|.*jitter.*|pretraining_tp|ep_size|tie_word_embeddings
    |num_nextn_predict_layers|max_position_embeddings|quantization_config|compression_config""",
    re.VERBOSE,
)

# Engines read these although no config class has them, so that leaving one out is a choice too.
_UNWRITTEN_DEFAULTS = {"is_causal": True, "dual_chunk_attention_config": None, "llama_4_scaling": None}

# Beside a full cache a GPU has little room, so the temporaries stay near 50 MB.
_CHUNK_VALUES = 1 << 22
_ODD_MULTIPLIER = 0x2C1B3C6D

_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100 << 20
_SAMPLE_RUNS = 4
_RUN_VALUES = 1024
_READERS = 8
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def of_config(config: Mapping[str, Any]) -> dict[str, str]:
    """The keys of a text model's config, as `to_dict()` gives them once the engine has applied its overrides.

    Every key counts unless it is known not to shape the cache, so this serves any family.
    """
    kept = _UNWRITTEN_DEFAULTS | {key: value for key, value in config.items() if not _INERT_KEYS.fullmatch(key)}
    rotary = json.dumps(_plain(config.get("rope_parameters")), default=str)
    if "dynamic" in rotary or "longrope" in rotary:
        kept["max_position_embeddings"] = config.get("max_position_embeddings")
    return {
        f"the config's {key}": json.dumps(_plain(value), sort_keys=True, default=str) for key, value in kept.items()
    }


def of_weights(weights: Iterable[tuple[str, torch.Tensor]], group: RankGroup | None = None) -> dict[str, str]:
    """Reads every value of these floating-point `weights`, on their device. All ranks of `group` must call it.

    The values of a weight are summed in no order, so the result is the same however the ranks divide, pad with zeros or
    replicate it. If only a part of a weight may be replicated, as the keys in a fused projection, give each part as a
    tensor of its own, under the weight's name.
    """
    ours = defaultdict(list)
    for name, weight in weights:
        ours[name].append(_sum_of_hashes(weight))
    # Replicas have equal sums, and count once.
    parts = {
        (name, part, value)
        for of_rank in _gather(ours, group)
        for name, values in of_rank.items()
        for part, value in enumerate(values)
    }
    sums: Counter[str] = Counter()
    for name, _, value in parts:
        sums[name] += value
    return _named("the loaded", [_by_kind((name, str(value).encode()) for name, value in sums.items())])


def of_checkpoint(
    folder: str | os.PathLike[str],
    dtype: torch.dtype,
    group: RankGroup | None = None,
    *,
    loaded_at: float | None = None,
) -> dict[str, str]:
    """Samples 4,096 values of every tensor in a folder of safetensors, which the ranks of `group` share out.

    This sees the weights that an engine quantises or repacks as it loads them. Floats count as the engine's `dtype`,
    and the division into files does not count. The result is empty unless every rank can read the files, and they have
    not changed since `loaded_at`, the `time.time()` at which the engine began to read them.
    """
    ours = None
    try:
        files = _files(Path(folder))
        share = files[group.rank :: group.size] if group else files
        with ThreadPoolExecutor(_READERS) as readers:
            sampled = list(readers.map(lambda file: _sample_file(file, dtype), share))
        if loaded_at is not None and _last_change(Path(folder), files) > loaded_at:
            raise ValueError("it has changed since it was loaded")
        ours = sampled
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as cause:
        _log.info("The checkpoint in %s gives no fingerprints: %r", folder, cause)
    gathered = _gather(ours, group)
    if None in gathered:
        return {}
    return _named("the checkpoint's", [of_file for of_rank in gathered for of_file in of_rank])


def _plain(value: Any) -> Any:
    """Makes `1e6` and `1000000` one value, and drops the older spelling of `rope_type`."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key != "type" or "rope_type" not in value}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _sum_of_hashes(weight: torch.Tensor) -> int:
    """Zero hashes to zero. The hash is not linear, or one value's rise could hide another's fall."""
    total = torch.zeros((), dtype=torch.int64, device=weight.device)
    rows = weight.detach() if weight.ndim else weight.detach()[None]
    for chunk in torch.split(rows, max(1, _CHUNK_VALUES * len(rows) // max(1, rows.numel()))):
        hashes = chunk.float().view(torch.int32) * _ODD_MULTIPLIER
        hashes ^= hashes >> 15
        hashes *= _ODD_MULTIPLIER
        total += hashes.sum(dtype=torch.int64)
    return int(total)


def _files(folder: Path) -> list[Path]:
    """Mistral's models have consolidated files, beside the indexed ones or alone. An engine may load either."""
    if not (folder / _INDEX).exists():
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise FileNotFoundError("it has no safetensors")
        return files
    names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
    indexed = {folder / name for name in names}
    consolidated = set(folder.glob("consolidated*.safetensors"))
    if consolidated and not any(file.exists() for file in indexed):
        return sorted(consolidated)
    return sorted(indexed | consolidated)


def _last_change(folder: Path, files: list[Path]) -> float:
    """A link that now points elsewhere is a change too."""
    links = [path for path in (*files, folder, *folder.absolute().parents) if path.is_symlink()]
    return max([file.stat().st_ctime for file in files] + [link.lstat().st_ctime for link in links])


def _sample_file(path: Path, dtype: torch.dtype) -> Counter[str]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError(f"{path.name} is no safetensors file")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        return _by_kind(
            (name, _sample_tensor(file.fileno(), 8 + header_bytes, entry, dtype)) for name, entry in header.items()
        )


def _sample_tensor(descriptor: int, data_start: int, entry: dict[str, Any], dtype: torch.dtype) -> bytes:
    """Runs of values that are spread evenly from the tensor's first value to its last."""
    stored = _FLOATS.get(entry["dtype"], torch.uint8)
    start, end = entry["data_offsets"]
    values = (end - start) // stored.itemsize
    run = min(values, _RUN_VALUES)
    firsts = sorted({(values - run) * number // (_SAMPLE_RUNS - 1) for number in range(_SAMPLE_RUNS)})
    sample = bytearray()
    for first in firsts:
        sample += os.pread(descriptor, run * stored.itemsize, data_start + start + first * stored.itemsize)
    if sample and stored not in (dtype, torch.uint8):
        converted = bytearray(len(sample) // stored.itemsize * dtype.itemsize)
        torch.frombuffer(converted, dtype=dtype).copy_(torch.frombuffer(sample, dtype=stored))
        sample = converted
    return str(entry["shape"]).encode() + sample


def _by_kind(contents: Iterable[tuple[str, bytes]]) -> Counter[str]:
    """Adds up the digests of the tensors whose names differ only in their numbers."""
    sums: Counter[str] = Counter()
    for name, content in contents:
        kind = ".".join("*" if part.isdigit() else part for part in name.split("."))
        sums[kind] += int.from_bytes(hashlib.sha256(name.encode() + b"\0" + content).digest()[:8], "little")
    return sums


def _named(source: str, shares: Iterable[Mapping[str, int]]) -> dict[str, str]:
    sums: Counter[str] = Counter()
    for share in shares:
        sums.update(share)
    return {f"{source} {kind}": f"{value % (1 << 64):016x}" for kind, value in sums.items()}


def _gather(value: Any, group: RankGroup | None) -> list[Any]:
    if group is None:
        return [value]
    return [json.loads(text) for text in group.all_gather(json.dumps(value).encode(), _GATHER_SECONDS)]
