"""A transfer back end for SGLang, which `--disaggregation-transfer-backend disagg` selects.

- `register` is the entry point, which every process of SGLang calls. The rest is imported only for this back end.
- `_manager` starts a rank's transceiver, with `_options` and `_weights`.
- `_cache` describes the tensors that `_pools` and `_state` find.
- `_sender` and `_receiver` each turn one request's calls into a session. `_aux` carries its row of metadata.
- `_release` keeps a failed request's pages out of use, `_samples` gives each sample a room, and `_metrics` counts.

SGLang's interface is too narrow for all that. So this package adds a member to SGLang's enum of back ends, and finds the
queue that makes its manager among its callers, for the tensors and the prompts. It also wraps the calls that open a
request, update the weights, fan a request out into samples, and agree on its end among pipeline stages.
"""

import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from disagg._plugins.errors import UnsupportedError

_NAME = "disagg"
# SGLang promises nothing about this interface, even between two patches.
_RELEASE = "1.0.1"


def register() -> None:
    release = version("sglang")
    if release != _RELEASE:
        # SGLang would only log another exception, and then not know the back end's name.
        if re.search(rf"--disaggregation-transfer-backend[ =]{_NAME}\b", " ".join(sys.argv)):
            raise SystemExit(UnsupportedError(f"SGLang {release}; install {_RELEASE}"))
        return

    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    member = object.__new__(TransferBackend)
    member._name_ = _NAME.upper()
    member._value_ = _NAME
    TransferBackend._value2member_map_[_NAME] = member
    HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", _class_of, HookType.AROUND)
    refuses_samples = "sglang.srt.managers.tokenizer_manager.TokenizerManager._shares_kv_handshake_room"
    HookRegistry.register(refuses_samples, _samples_share_a_room, HookType.AROUND)
    add_disagg_transfer_backend_choices([_NAME])


def _class_of(original: Callable[[Any, Any], Any], backend: Any, kind: Any) -> Any:
    if backend.value != _NAME or kind.value == "kvargs":
        return original(backend, kind)

    from ._manager import Manager, NoBootstrapServer
    from ._receiver import Receiver
    from ._sender import Sender

    classes = {"manager": Manager, "sender": Sender, "receiver": Receiver, "bootstrap_server": NoBootstrapServer}
    return classes[kind.value]


def _samples_share_a_room(original: Callable[[Any, Any], bool], manager: Any, request: Any) -> bool:
    if not original(manager, request):
        return False
    if manager.server_args.disaggregation_transfer_backend != _NAME:
        return True

    from ._samples import allow

    allow(manager, request)
    return False
