"""vLLM's own scheduler, cache planning and allocation round the connector, with a made-up model for its workers."""

from needs import require

require("vllm", "DISAGG_REQUIRE_VLLM")

import copy
import itertools
import json
import pickle
import threading
import time
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest import mock

import made_up
import numpy as np
import torch
from ranks import on_ranks
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from disagg.vllm._metrics import Stats
from disagg.vllm._ranks import Ranks

HEADS, HEAD_SIZE, VOCABULARY, MAX_TOKENS = 6, 8, 1000, 256
DEADLINE_SECONDS = 30
WINDOW = 33
DONE, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
FULL, HYBRID = (None, None, None, None), (None, WINDOW, WINDOW, None, WINDOW, WINDOW)
MODULE = {"kv_connector_module_path": "disagg.vllm.connector"}

kv_cache_utils.init_none_hash(sha256)


def model_config(folder, max_tokens=MAX_TOKENS):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 48 * HEAD_SIZE,
        "num_attention_heads": 48,
        "num_key_value_heads": HEADS,
        "num_hidden_layers": len(HYBRID),
        "max_position_embeddings": max_tokens,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float32", max_model_len=max_tokens)


def prompt(length, seed=0):
    """A longer prompt of the same seed extends a shorter one."""
    return [(seed * 131 + position * 7) % VOCABULARY for position in range(length)]


def continued(tokens, length):
    """The tokens, and then those that the model samples."""
    tokens = list(tokens[:length])
    while len(tokens) < length:
        tokens.append(sum(tokens) % VOCABULARY)
    return tokens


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
        dcp=1,
        interleave=1,
        blocks=128,
        block_size=16,
        step_tokens=64,
        kernel_blocks=lambda plan: None,
        layout="LBNHC",
        policy="fail",
        overlap=False,
        prefixes=True,
        hybrid_manager=True,
        module=lambda name: {},
        conv_sections=None,
        is_channels_first=False,
        loaded=None,
        transfer=None,
        adjust=lambda config: None,
        **settings,
    ):
        """`layers` is a list or a dictionary by name. `module` gives a layer's keys for `made_up.Attention`."""
        # The lease is longer than any wait here, so that it cannot stand in for a message.
        extra = {"kv_connector_extra_config": {"lease_ms": 600_000} | settings}
        transfer = transfer or {"kv_connector": "DisaggConnector", "kv_role": role} | MODULE | extra
        self.config = config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(
                block_size=block_size, num_gpu_blocks_override=blocks, enable_prefix_caching=prefixes
            ),
            parallel_config=ParallelConfig(
                tensor_parallel_size=tp,
                pipeline_parallel_size=pp,
                # So both ways from a scheduler to a single worker are tried.
                distributed_executor_backend="uni" if overlap and tp * pp == 1 else "mp",
            ),
            scheduler_config=SchedulerConfig(
                max_model_len=model.max_model_len,
                is_encoder_decoder=False,
                max_num_seqs=16,
                max_num_batched_tokens=step_tokens,
                async_scheduling=overlap,
            ),
            kv_transfer_config=KVTransferConfig(kv_load_failure_policy=policy, **transfer),
        )
        # A platform would settle these, and without a GPU vLLM finds none.
        config.cache_config.kv_cache_layout = layout
        config.scheduler_config.disable_hybrid_kv_cache_manager = not hybrid_manager
        config.parallel_config.decode_context_parallel_size = dcp
        config.parallel_config.cp_kv_cache_interleave_size = interleave
        layers = layers or [attention(window, tp, block_size) for window in windows]
        layers = layers if isinstance(layers, dict) else {layer_name(at): layer for at, layer in enumerate(layers)}
        modules = {
            name: made_up.Attention(layer.spec, **{"heads": HEADS} | module(name)) for name, layer in layers.items()
        }
        config.compilation_config.static_forward_context.update(modules)
        self._loaded = loaded or torch.nn.Module()
        self._loaded.attention = torch.nn.ModuleList(modules[name] for name in layers if not layers[name].is_draft)

        held = [
            {name: layers[name] for at, name in enumerate(layers) if at * pp // len(layers) == rank // tp}
            for rank in range(tp * pp)
        ]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, held)
        plans = kv_cache_planning.get_kv_cache_configs(config, held, [1 << 40] * len(held), groups)
        plan = kv_cache_utils.generate_scheduler_kv_cache_config(plans)
        config.cache_config.num_gpu_blocks = plan.num_blocks
        config.cache_config.block_size = min(
            group.block_size for group in plan.kv_cache_groups if group.prefix_cacheable
        )
        scheduler_block_size, plan.hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        self._hasher = kv_cache_utils.get_request_block_hasher(plan.hash_block_size, sha256)
        adjust(config)

        order = config.cache_config.get_resolved_kv_cache_layout()
        self.ranks = [
            made_up.Rank(
                of,
                allocate_kv_cache(of, torch.device("cpu"), order, kernel_blocks(of)),
                modules,
                rank % tp,
                tp,
                (rank % dcp, dcp, interleave),
                conv_sections,
                is_channels_first,
            )
            for rank, of in enumerate(plans)
        ]
        of_workers = copy.copy(config)
        if any(layer.is_draft for layer in layers.values()):
            of_workers.speculative_config = SimpleNamespace(draft_model_config=model)
        self.workers = [KVConnectorFactory.create_connector(of_workers, KVConnectorRole.WORKER, of) for of in plans]
        with mock.patch.object(mamba_utils, "is_conv_state_dim_first", lambda: is_channels_first):
            self._register(tp, dcp)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=plan,
            structured_output_manager=StructuredOutputManager(config),
            block_size=scheduler_block_size,
            hash_block_size=plan.hash_block_size,
            collect_stats=True,
        )
        self._introduce()
        self._aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(self.workers))
        self._names, self._in_flight, self._overlap = itertools.count(), [], overlap
        self.computed = Counter()
        """For each request, the tokens of its prompt that went through the model."""
        self.outputs = defaultdict(list)
        """What each request's client got."""
        self.answers = {}
        """The `kv_transfer_params` of each finished request."""
        self.stats = Stats()
        self.after_layer = lambda name: None

    def get_model(self):
        """The connector asks this of the runner that registers the cache."""
        return self._loaded

    def _register(self, tp, dcp):
        place = threading.local()

        def register(group):
            place.ranks = Ranks(group, (group.rank % tp, tp), (group.rank % dcp, dcp))
            self.workers[group.rank].register_kv_caches(self.ranks[group.rank].tensors)

        with mock.patch.object(Ranks, "of_this_worker", lambda: place.ranks):
            on_ranks(len(self.workers), register)

    def _introduce(self):
        tp = self.config.parallel_config.tensor_parallel_size
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {divmod(rank, tp): worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        )

    def sleep_and_wake(self):
        assert self.scheduler.reset_prefix_cache()
        for worker, rank in zip(self.workers, self.ranks, strict=True):
            worker.unregister_kv_caches()
            for tensor in rank.tensors.values():
                tensor.zero_()
        on_ranks(len(self.workers), lambda group: self.workers[group.rank].restore_kv_caches())
        self._introduce()

    def add(self, tokens, params=None, max_tokens=4, cache_salt=None, adapter=None, name=None, embeds=None, **sampling):
        sampling = {"ignore_eos": True, "extra_args": {"kv_transfer_params": copy.deepcopy(params)}} | sampling
        request = Request(
            f"{name or 'request'}-{0 if name else next(self._names):08}",
            list(tokens),
            SamplingParams(max_tokens=max_tokens, **sampling),
            None,
            prompt_embeds=embeds,
            block_hasher=self._hasher,
            cache_salt=cache_salt,
        )
        request.lora_request = adapter
        self.scheduler.add_request(request)
        return request

    def prefill(self, tokens, adapter=None, sampling=None, **keys):
        """Returns the answer's parameters."""
        request = self.add(tokens, {"do_remote_decode": True} | keys, max_tokens=1, adapter=adapter, **sampling or {})
        run(request.is_finished, self)
        return self.answers[request.request_id]

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def tokens_of(self, request):
        return [token for output in self.outputs[request.request_id] for token in output.new_token_ids]

    @property
    def endpoint(self):
        (connector,) = getattr(self.workers[0], "_connectors", self.workers[:1])
        return connector.worker.transceiver.params().to_dict()["ctx_info_endpoint"]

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
                self._take(client)

    def _take(self, client):
        for output in client.outputs:
            self.outputs[output.request_id].append(output)
            if output.finished:
                self.answers[output.request_id] = json.loads(json.dumps(output.kv_transfer_params))
        if client.scheduler_stats and (stats := client.scheduler_stats.kv_connector_stats):
            self.stats = self.stats.aggregate(Stats(stats.get("DisaggConnector", stats)))

    def _execute(self, step):
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        spans = [
            range(request.num_computed_tokens - count, request.num_computed_tokens)
            for request, count in zip(requests, step.num_scheduled_tokens.values(), strict=True)
        ]
        for request, span in zip(requests, spans, strict=True):
            self.computed[request.request_id] += len(range(span.start, min(span.stop, request.num_prompt_tokens)))
        sampled = [
            continued(request.all_token_ids, span.stop + 1)[-1:] if span.stop >= request.num_tokens else []
            for request, span in zip(requests, spans, strict=True)
        ]
        ids = np.array([tokens * 2 or [0, 0] for tokens in sampled], np.int32).reshape(-1, 2)
        logprobs = LogprobsLists(ids, -ids.astype(np.float32) / 7, np.ones(len(ids), np.int32))
        outputs = []
        for rank, worker in zip(self.ranks, self.workers, strict=True):
            rank.prepare(step)
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(step.kv_connector_metadata)))
            self._forward(rank, worker, requests, spans)
            worker.wait_for_save()
            results = worker.get_transfer_results(step.finished_req_ids)
            news = KVConnectorOutput(
                finished_sending=results.finished_sending,
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            worker.clear_connector_metadata()
            names = list(step.num_scheduled_tokens)
            outputs.append(ModelRunnerOutput(names, sampled, logprobs=logprobs, kv_connector_output=news))
        return self._aggregator.aggregate(outputs)

    def _forward(self, rank, worker, requests, spans):
        for name, group in rank.layers() if requests else []:
            for request, span in zip(requests, spans, strict=True):
                table = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[group]
                tokens = continued(request.all_token_ids, span.stop)
                rank.run_layer(name, group, request.request_id, tokens, span, table)
            worker.save_kv_layer(name, rank.tensors[name], None)
            self.after_layer(name)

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
    assert [engine.stats.data.get("held_blocks", 0) for engine in engines] == [0] * len(engines)


def hand_over(context, generation, tokens, **keys):
    """A stock router's two calls, in turn."""
    request = generation.add(tokens, context.prefill(tokens), **keys)
    settle(context, generation)
    return request


_ids = itertools.count(1)


def call_at_once(context, generation, tokens, first_token=True, **keys):
    """Returns the prefill's request and the decoder's."""
    named = {"disagg_request_id": next(_ids), "ctx_info_endpoint": context.endpoint}
    transfer = {"disagg": named, "at_once": True, "first_token": first_token}
    prefill = context.add(tokens, {"do_remote_decode": True} | transfer, **keys | {"max_tokens": 1})
    return prefill, generation.add(tokens, {"do_remote_prefill": True} | transfer, **keys)


def outcome(engine, request):
    """Its status, and how much of its prompt the engine computed. It checks the answer too."""
    tokens = list(request.prompt_token_ids)
    answer = engine.tokens_of(request)
    assert answer == continued(tokens, len(tokens) + len(answer))[len(tokens) :]
    assert request.status != DONE or len(answer) == request.max_tokens
    return request.status, engine.computed[request.request_id]
