"""Reads `kv_connector_extra_config`, and refuses the modes of vLLM that would go wrong."""

from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.utils.network_utils import get_ip

from disagg import InvalidError, Settings
from disagg._plugins.errors import refuse

from . import _releases

IDENTITY_KEY = "model_identity"

# They tune NixlConnector's own transport, so a configuration that has them works unchanged.
NIXL_KEYS = (
    "backends",
    "enforce_handshake_compat",
    "engine_ttl",
    "mamba_checkpoint_backoff",
    "num_threads",
    "push_registration_timeout",
    "transfer_mode",
    "ucx_backend_params",
)


@dataclass(frozen=True)
class Options:
    settings: Settings
    identity: str
    history_seconds: float
    """How long a decoder offers a finished request's cache to the next turn's prefill. With 0 it offers none."""
    least_history_tokens: float
    """A prefill computes a shorter history sooner than it would load it."""
    unused_keys: list[str]

    @classmethod
    def read(cls, extra_config: dict[str, Any]) -> "Options":
        """Raises for any setting that a start would refuse."""
        keys = {key.lower(): value for key, value in extra_config.items() if key not in NIXL_KEYS}
        identity = _take(keys, IDENTITY_KEY, "", "a string")
        keeps_history = _take(keys, "bidirectional_kv_xfer", False, "true or false")
        history_seconds = _take_number(keys, "decoder_kv_blocks_ttl", 480)
        least_history_tokens = _take_number(keys, "kv_recompute_threshold", 64)
        if "kv_lease_duration" in keys:
            lease_seconds = _take_number(keys, "kv_lease_duration", 0)
            keys.setdefault("lease_ms", round(lease_seconds * 1000))
        if Settings(**keys).has_secret and not keys.get("bind") and not keys.get("advertise"):
            keys["bind"] = get_ip()
        settings = Settings(**keys)
        settings.check()
        unused_keys = [key for key in extra_config if key in NIXL_KEYS]
        return cls(settings, identity, history_seconds if keeps_history else 0, least_history_tokens, unused_keys)


def check_modes(config: VllmConfig) -> None:
    parallel = config.parallel_config
    refuse(
        {
            "elastic expert parallelism": parallel.enable_elastic_ep,
            "the external launcher": parallel.distributed_executor_backend == "external_launcher",
            "auxiliary outputs": config.aux_output_config.enabled,
            "diffusion models": config.model_config.is_diffusion,
            "`--mamba-cache-mode all`; use `align`": getattr(config.cache_config, "mamba_cache_mode", "") == "all",
            "FP8 scales that each server calculates": getattr(config.cache_config, "calculate_kv_scales", False),
            f"sleep mode on vLLM {_releases.RELEASE}, which does not tell connectors of it": (
                config.model_config.enable_sleep_mode and not _releases.TELLS_CONNECTORS_OF_SLEEP
            ),
        }
    )


def _take(keys: dict[str, Any], key: str, default: Any, kind: str) -> Any:
    value = keys.pop(key, default)
    if not isinstance(value, type(default)):
        raise InvalidError(f"`{key}` must be {kind}, not {value!r}")
    return value


def _take_number(keys: dict[str, Any], key: str, default: float) -> float:
    value = keys.pop(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**31:
        raise InvalidError(f"`{key}` must be a number from 0 to 2^31, not {value!r}")
    return value
