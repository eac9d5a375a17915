"""Makes a rank's settings from SGLang's, and refuses the modes of SGLang that would go wrong."""

import ipaddress
import socket
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_exec, get_lora, get_memory, get_parallel, get_serving
from sglang.srt.utils.network import get_local_ip_auto

from disagg import Settings
from disagg._plugins.errors import refuse


def settings(port: int | None) -> Settings:
    """`DISAGG_` variables override these, as they do any settings."""
    keys: dict[str, Any] = {"lease_ms": 1000 * envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()}
    if port is not None:
        keys["ports"] = f"{port}-{port}"
    if Settings().has_secret:
        keys["bind"] = _own_address()
    made = Settings(**keys)
    made.check()
    return made


def address_of(host: str) -> str:
    """SGLang's own addresses are IPv4 where a host has both, so that comes first here too."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _own_address() -> str:
    """The router names a prefill by the host in its URL, so the server's own `--host` is the best guess."""
    served = address_of(get_serving().host)
    is_ours = get_parallel().node_rank == 0 and not ipaddress.ip_address(served).is_unspecified
    return served if is_ours else str(get_local_ip_auto())


def check_modes() -> None:
    parallel, disaggregation = get_parallel(), get_disagg()
    refuse(
        {
            "data parallelism, other than attention's": parallel.num_dp_ranks > parallel.attn_dp_size,
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            # An image would stand for other token ids on each server, so the two prompts would never match.
            "SGLANG_MM_SKIP_COMPUTE_HASH": envs.SGLANG_MM_SKIP_COMPUTE_HASH.get(),
            "LoRA adapters": get_lora().enable_lora,
            "--enable-unified-memory": get_memory().enable_unified_memory,
            "--enable-hisparse": get_memory().enable_hisparse,
            "--enable-memory-saver": get_exec().features.enable_memory_saver,
            "--enable-pd-role-switch": disaggregation.enable_pd_role_switch,
            "--optimistic-prefill-attempts": disaggregation.optimistic_prefill_attempts,
            "--disaggregation-enable-kv-checksum; set DISAGG_CHECKSUMS=true": (
                disaggregation.disaggregation_enable_kv_checksum
            ),
        }
    )


def check_window(page_tokens: int) -> None:
    """For a server with a pool for sliding windows."""
    disaggregation = get_disagg()
    has_radix_cache = disaggregation.disaggregation_decode_enable_radix_cache
    # SGLang would then keep a window's slots for the whole prompt, and reuse some that it has never asked to be sent.
    reuses_unsent = disaggregation.disaggregation_mode == "decode" and has_radix_cache and page_tokens == 1
    refuse({"sliding windows in a decoder's radix cache with pages of one token; set --page-size": reuses_unsent})
