"""What a worker finds out once, with the engine's other workers, to start a transceiver on its cache."""

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from disagg import Transceiver, log_to
from disagg._plugins.announcement import announce
from disagg._plugins.callers import caller_with
from disagg._plugins.parts import Life
from disagg._plugins.weights import Weights

from ._layers import held_layers
from ._layout import Layer, Layout
from ._messages import Introduction
from ._options import Options
from ._ranks import Ranks
from ._weights import watch

_log = init_logger("vllm.disagg")

_GATHER_SECONDS = 120


class Registration:
    def __init__(
        self, config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, torch.Tensor], options: Options
    ) -> None:
        """Every worker of the engine must make one, and then call `start`."""
        log_to(_log)
        # It is the model's runner that registers the cache.
        runner = caller_with("get_model")
        model = runner.get_model() if runner else torch.nn.Module()
        self._options = options
        self._ranks = ranks = Ranks.of_this_worker()
        held = held_layers(config, cache_config, tensors, model, ranks)
        gathered = ranks.group.all_gather(msgspec.json.encode([layer.layer for layer in held]), _GATHER_SECONDS)
        layers = [layer for of_rank in gathered for layer in msgspec.json.decode(of_rank, type=list[Layer])]
        self.layout = Layout(held, layers, ranks.tensor)
        # There are no weights to watch if the operator vouches for them.
        self._weights: Weights | None = None
        self._fingerprints: dict[str, str] = {}
        if not options.identity:
            self._weights, self._fingerprints = watch(model, config, ranks.group)
        # In these modes a layer is called before all of the step's tokens are in its cache.
        parallel = config.parallel_config
        self.streams_by_layer = not parallel.use_ubatching and parallel.prefill_context_parallel_size == 1

    def start(self) -> Transceiver:
        cache = self.layout.register(self._options.identity, self._fingerprints)
        transceiver = Transceiver(cache, self._ranks.group, self._options.settings)
        if self._ranks.group.rank == 0:
            self._announce(transceiver, cache.model.identity)
        return transceiver

    def introduce(self, transceiver: Transceiver) -> Introduction:
        # A draft does not count, so that servers with and without one come to the same choices.
        lives = {layer.life for layer in self.layout.layers if not layer.is_draft}
        has_state = any(life.per_request for life in lives)
        return Introduction(transceiver.params().to_json(), lives == {Life()}, has_state)

    def check_weights(self) -> None:
        if self._weights:
            self._weights.check()

    def _announce(self, transceiver: Transceiver, identity: str) -> None:
        advice = "it needs both a secret, in DISAGG_SECRETS_FILE, and a reachable address, in VLLM_HOST_IP or `bind`"
        announce(_log, transceiver, identity, advice)
        if self._options.unused_keys:
            _log.info("These keys tune NixlConnector, and do nothing here: %s", ", ".join(self._options.unused_keys))
