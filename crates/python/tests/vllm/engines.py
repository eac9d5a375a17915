"""vLLM's own scheduler, cache planning and allocation round the connector, with a made-up model for its workers.

The model writes into each token's row a value that depends on all tokens up to it, and checks every row that
attention would read. So any wrong byte that could reach an answer fails the test.
"""

from needs import require

require("vllm", "DISAGG_REQUIRE_VLLM")

import itertools
import pickle
import threading
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from ranks import on_ranks
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

HEADS, HEAD_SIZE, VOCABULARY, MAX_TOKENS = 6, 8, 1000, 256
DEADLINE_SECONDS = 30
WINDOW = 33
DONE, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
FULL, HYBRID = (None, None, None, None), (None, WINDOW, WINDOW, None, WINDOW, WINDOW)

kv_cache_utils.init_none_hash(sha256)


def prompt(length, seed=0):
    """A longer prompt of the same seed extends a shorter one."""
    return [(seed * 131 + position * 7) % VOCABULARY for position in range(length)]


def sequence(request, length):
    """The request's tokens, with those that the model has sampled but the scheduler has yet to see."""
    tokens = list(request.all_token_ids[:length])
    while len(tokens) < length:
        tokens.append(sum(tokens) % VOCABULARY)
    return tokens


def rows(tokens, layer, heads):
    """What the model caches, as (head, token, value)."""
    prefixes = torch.tensor(list(itertools.accumulate(tokens, lambda state, token: (state * 31 + token + 1) % 9973)))
    places = (layer * HEADS + torch.tensor(heads))[:, None, None] * 2 * HEAD_SIZE + torch.arange(2 * HEAD_SIZE)
    return (prefixes[None, :, None] * 1024 + places).float()


def attention(window, ranks=1, block_size=16, **changes):
    keys = {"num_kv_heads": max(1, HEADS // ranks), "head_size": HEAD_SIZE, "dtype": torch.float32} | changes
    spec = AttentionSpec(block_size=block_size, **keys)
    if window is None:
        return FullAttentionManager.layer_config(spec)
    return SlidingWindowManager.layer_config(spec, sliding_window=window)


def layer_name(layer):
    return f"model.layers.{layer}.self_attn.attn"


class Engine:
    def __init__(
        self,
        model,
        role,
        *,
        windows=FULL,
        layers=None,
        tp=1,
        pp=1,
        blocks=128,
        block_size=16,
        layout="LBNHC",
        policy="fail",
        overlap=False,
        prefixes=True,
        module=None,
        loaded=None,
        adjust=lambda config: None,
        **settings,
    ):
        self.config = config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(
                block_size=block_size, num_gpu_blocks_override=blocks, enable_prefix_caching=prefixes
            ),
            parallel_config=ParallelConfig(
                tensor_parallel_size=tp, pipeline_parallel_size=pp, distributed_executor_backend="mp"
            ),
            scheduler_config=SchedulerConfig(
                max_model_len=MAX_TOKENS,
                is_encoder_decoder=False,
                max_num_seqs=16,
                max_num_batched_tokens=64,
                async_scheduling=overlap,
            ),
            kv_transfer_config=KVTransferConfig(
                kv_connector="DisaggConnector",
                kv_connector_module_path="disagg.vllm.connector",
                kv_role=role,
                kv_load_failure_policy=policy,
                # Longer than any wait here, so that no lease can stand in for a message.
                kv_connector_extra_config={"lease_ms": 600_000} | settings,
            ),
        )
        # A platform would settle these, and without a GPU vLLM finds none.
        config.cache_config.kv_cache_layout = layout
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        self._windows, self._tp = windows, tp
        self._loaded = loaded or torch.nn.Module()
        layers = layers or [attention(window, tp, block_size) for window in windows]
        keys = {"get_attn_backend": lambda: SimpleNamespace(get_name=lambda: "FLASH_ATTN")} | (module or {})
        for layer in range(len(layers)):
            config.compilation_config.static_forward_context[layer_name(layer)] = SimpleNamespace(**keys)
        held = [
            {layer_name(at): layer for at, layer in enumerate(layers) if at * pp // len(layers) == rank // tp}
            for rank in range(tp * pp)
        ]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, held)
        self._plans = kv_cache_planning.get_kv_cache_configs(config, held, [1 << 30] * len(held), groups)
        plan = kv_cache_utils.generate_scheduler_kv_cache_config(self._plans)
        config.cache_config.num_gpu_blocks = plan.num_blocks
        scheduler_block_size, plan.hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        self._hasher = kv_cache_utils.get_request_block_hasher(plan.hash_block_size, sha256)
        adjust(config)

        self.workers = [KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, of) for of in self._plans]
        order = config.cache_config.get_resolved_kv_cache_layout()
        self._tensors = [allocate_kv_cache(of, torch.device("cpu"), order) for of in self._plans]
        self._register()
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=plan,
            structured_output_manager=StructuredOutputManager(config),
            block_size=scheduler_block_size,
            hash_block_size=plan.hash_block_size,
        )
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {divmod(rank, tp): worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        )
        self._aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(self.workers))
        self._names, self._in_flight, self._overlap = itertools.count(), [], overlap
        self.computed = Counter()
        """For each request, the tokens of its prompt that went through the model."""
        self.answers = {}
        """The `kv_transfer_params` of each finished request."""

    def get_model(self):
        """The connector asks this of the runner that registers the cache."""
        return self._loaded

    def _register(self):
        place = threading.local()

        def register(group):
            place.ranks = group, (group.rank % self._tp, self._tp)
            self.workers[group.rank].register_kv_caches(self._tensors[group.rank])

        with mock.patch("disagg.vllm._worker._ranks", lambda _: place.ranks):
            on_ranks(len(self.workers), register)

    def add(self, tokens, params=None, max_tokens=4, cache_salt=None, adapter=None, **sampling):
        sampling = SamplingParams(
            max_tokens=max_tokens, ignore_eos=True, extra_args={"kv_transfer_params": params}, **sampling
        )
        name = f"request-{next(self._names)}"
        request = Request(name, tokens, sampling, None, block_hasher=self._hasher, cache_salt=cache_salt)
        request.lora_request = adapter
        self.scheduler.add_request(request)
        return request

    def prefill(self, tokens, adapter=None, **keys):
        """Returns the answer's parameters. The workers hear of the offer only with the next step."""
        request = self.add(tokens, {"do_remote_decode": True} | keys, max_tokens=1, adapter=adapter)
        run(request.is_finished, self)
        return self.answers[request.request_id]

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    @property
    def held_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def is_idle(self):
        return not (self._in_flight or self.scheduler.has_requests())

    def step(self):
        """Like vLLM's engine, it does nothing unless the scheduler asks for a step."""
        scheduled = self.scheduler.should_schedule()
        if scheduled:
            step = self.scheduler.schedule()
            self._in_flight.append((step, self._execute(step)))
        # With overlap, the scheduler sees a step's output only after it has scheduled the next.
        if len(self._in_flight) > (scheduled and self._overlap):
            for client in self.scheduler.update_from_output(*self._in_flight.pop(0)).values():
                self.answers |= {out.request_id: out.kv_transfer_params for out in client.outputs if out.finished}

    def _execute(self, step):
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        spans = [
            range(request.num_computed_tokens - count, request.num_computed_tokens)
            for request, count in zip(requests, step.num_scheduled_tokens.values(), strict=True)
        ]
        for request, span in zip(requests, spans, strict=True):
            self.computed[request.request_id] += len(range(span.start, min(span.stop, request.num_prompt_tokens)))
        sampled = [
            sequence(request, span.stop + 1)[-1:] if span.stop >= request.num_tokens else []
            for request, span in zip(requests, spans, strict=True)
        ]
        outputs = []
        for rank, worker in enumerate(self.workers):
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(step.kv_connector_metadata)))
            for request, span in zip(requests, spans, strict=True):
                self._forward(rank, request, span)
            results = worker.get_transfer_results(step.finished_req_ids)
            news = KVConnectorOutput(
                finished_sending=results.finished_sending,
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            worker.clear_connector_metadata()
            outputs.append(ModelRunnerOutput(list(step.num_scheduled_tokens), sampled, kv_connector_output=news))
        return self._aggregator.aggregate(outputs)

    def _forward(self, rank, request, span):
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        first_head = rank % self._tp * HEADS // self._tp
        heads = range(first_head, first_head + max(1, HEADS // self._tp))
        for group, table in zip(self._plans[rank].kv_cache_groups, tables, strict=True):
            positions = torch.arange(span.stop)
            blocks, slots = torch.tensor(table)[positions // group.block_size], positions % group.block_size
            for name in group.layer_names:
                layer = int(name.split(".")[2])
                cache = self._tensors[rank][name]
                expected = rows(sequence(request, span.stop), layer, heads).transpose(0, 1)
                cache[blocks[span.start :], :, slots[span.start :]] = expected[span.start :]
                oldest = max(0, span.start + 1 - (self._windows[layer] or MAX_TOKENS))
                wrong = (cache[blocks, :, slots] != expected).flatten(1).any(1)[oldest:].nonzero() + oldest
                assert wrong.numel() == 0, f"{request.request_id} reads wrong tokens {wrong.flatten()} in {name}"

    def shutdown(self):
        for worker in self.workers:
            worker.shutdown()


def run(condition, *engines):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the engines did not get there"
        for engine in engines:
            engine.step()
        # Leave the transceivers' threads a core, as vLLM's engine does.
        time.sleep(0.001)


def settle(*engines):
    """Runs the engines until they stop by themselves, and checks that they hold nothing then."""
    run(lambda: all(engine.is_idle() for engine in engines), *engines)
    assert [engine.held_blocks for engine in engines] == [0] * len(engines)
