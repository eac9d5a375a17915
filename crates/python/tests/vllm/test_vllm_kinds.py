"""Each kind of cache, through vLLM's real specs and scheduler."""

import itertools
from dataclasses import replace

import pytest
from engines import DONE, FAILED, MAX_TOKENS, attention, call_at_once, hand_over, outcome, prompt, run, settle

# isort: split
import made_up
import torch
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum as Recurrence
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    FullAttentionManager,
    MambaManager,
    SinkFullAttentionManager,
)
from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec, MLAAttentionSpec

from disagg import ProgressWord
from disagg._plugins.errors import UnsupportedError

full = FullAttentionManager.layer_config


def check_both_ways(context, generation, lengths=(2, 16, 17, 150)):
    """The decoder computes the last token at most with the calls in turn, and nothing with both at once."""
    for length in lengths:
        status, computed = outcome(generation, hand_over(context, generation, prompt(length, seed=length)))
        assert (status, computed <= 1) == (DONE, True)
        _, request = call_at_once(context, generation, prompt(length, seed=length + 1))
        settle(context, generation)
        assert outcome(generation, request) == (DONE, 0)


def latent(block_size=16, **changes):
    keys = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": 24, "dtype": torch.float32} | changes
    return MLAAttentionSpec(block_size=block_size, **keys)


def test_a_latent_cache_reaches_every_tensor_parallel_rank_and_block_size(start):
    context = start("kv_producer", tp=2, layers=[full(latent())])
    check_both_ways(context, start("kv_consumer", tp=3, layers=[full(latent(32))], block_size=32))


def test_chunked_attention_moves_only_its_chunk(start):
    layers = [attention(None), ChunkedLocalAttentionManager.layer_config(attention(None).spec, attention_chunk_size=48)]
    context, generation = start("kv_producer", layers=layers), start("kv_consumer", layers=layers)
    check_both_ways(context, generation, [47, 48, 49, 100])
    token_bytes = layers[0].spec.page_size_bytes // 16
    assert generation.stats.data["transfers"][-1][2] == (100 + 4) * token_bytes


def test_a_compressed_cache_moves_with_its_open_group(start):
    ring = CircularBufferManager.layer_config(latent(8))
    layers = [full(latent(32, tokens_per_state=4)), full(latent(32, tokens_per_state=16, head_size=96)), ring]
    keys = {"layers": layers, "layout": "BLHNC", "block_size": 32}
    check_both_ways(start("kv_producer", tp=2, **keys), start("kv_consumer", tp=3, **keys), [2, 5, 33, 64, 65, 150])


def shuffled(name):
    return {"shuffles": True}


@pytest.mark.parametrize(("layout", "ranks"), [("LBHNC", 3), ("LBNHC", 2)])
def test_a_back_end_that_shuffles_its_pages_is_found_out_and_has_them_moved_whole(start, layout, ranks):
    context = start("kv_producer", module=shuffled, layout=layout, tp=2)
    check_both_ways(context, start("kv_consumer", module=shuffled, layout=layout, tp=ranks))


@pytest.mark.parametrize(
    ("layout", "theirs"),
    [("LBHNC", {"block_size": 32}), ("LBHNC", {"module": lambda name: {}}), ("LBNHC", {"tp": 2})],
    ids=["block size", "back end", "ranks"],
)
def test_whole_pages_do_not_pair_with_pages_of_another_shape(start, log, layout, theirs):
    keys = {"module": shuffled, "layout": layout}
    request = hand_over(start("kv_producer", **keys), start("kv_consumer", **keys | theirs), prompt(40))
    assert request.status == FAILED
    assert "MADE_UP page of float32" in log.text or "key_value" in log.text


def test_the_trial_write_leaves_the_cache_as_it_was(start):
    for tensor in start("kv_both").ranks[0].tensors.values():
        assert (tensor.view(torch.uint8) == made_up.STALE).all()


def fp8(key_scale):
    return {
        "layers": [attention(None, dtype=torch.uint8, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR)],
        "module": lambda name: {"_k_scale": torch.tensor(key_scale)},
    }


@pytest.mark.parametrize(("key_scale", "status"), [(0.5, DONE), (0.25, FAILED)])
def test_fp8_caches_pair_only_with_equal_scales(start, key_scale, status):
    request = hand_over(start("kv_producer", **fp8(0.5)), start("kv_consumer", **fp8(key_scale)), prompt(40))
    assert request.status == status


def test_pages_with_packed_scales_move_whole(start):
    packed = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.NVFP4, "num_head_slots": 6, "state_content_bytes": 9}
    keys = {"layers": [attention(None, ranks=2, **packed)], "tp": 2, "layout": "LBHNC", "module": shuffled}
    check_both_ways(start("kv_producer", **keys), start("kv_consumer", **keys))


def test_layers_with_unlike_heads_are_each_divided_by_their_own(start):
    def engine(role, tp):
        layers = [attention(None, tp), attention(None, num_kv_heads=max(1, 2 // tp))]
        return start(role, tp=tp, layers=layers, module=lambda name: {"heads": 6 if ".0." in name else 2})

    check_both_ways(engine("kv_producer", 6), engine("kv_consumer", 2))


def recurrent(kind, groups, tp, is_channels_first, prefixes):
    """An attention layer, and a layer with a state of 6 heads. Their pages are of one size."""
    keys = (groups * 4, groups == 1)
    values = (6 * 2, False)
    sections = [values, keys, keys] if kind == Recurrence.MAMBA2 else [keys, keys, values]
    channels = sum(size if is_copied else size // tp for size, is_copied in sections)
    rows = attention(None, tp)
    state = MambaSpec(
        block_size=16 if prefixes else MAX_TOKENS,
        shapes=((channels, 3) if is_channels_first else (3, channels), (6 // tp, 2, 4)),
        dtypes=(torch.bfloat16, torch.float32),
        mamba_type=kind,
        page_size_padded=rows.spec.page_size_bytes,
    )

    def adjust(config):
        config.model_config.hf_text_config.n_groups = groups

    layers = [MambaManager.layer_config(state, enable_prefix_caching=prefixes), rows]
    options = {"conv_sections": sections, "is_channels_first": is_channels_first, "prefixes": prefixes}
    return {"layers": layers, "tp": tp, "adjust": adjust} | options


@pytest.mark.parametrize(("is_channels_first", "prefixes"), [(False, True), (True, False)])
@pytest.mark.parametrize(
    ("kind", "groups"), [(Recurrence.MAMBA2, 6), (Recurrence.MAMBA2, 1), (Recurrence.GDN_ATTN, 6)], ids=str
)
def test_recurrent_state_is_divided_again_by_head(start, kind, groups, is_channels_first, prefixes):
    context = start("kv_producer", **recurrent(kind, groups, 3, is_channels_first, prefixes))
    check_both_ways(context, start("kv_consumer", **recurrent(kind, groups, 2, is_channels_first, prefixes)))


@pytest.mark.parametrize(("tp", "status"), [(3, DONE), (2, FAILED)])
def test_state_of_an_unknown_kind_moves_only_between_equal_ranks(start, tp, status):
    context = start("kv_producer", **recurrent(Recurrence.SHORT_CONV, 6, 3, False, True))
    generation = start("kv_consumer", **recurrent(Recurrence.SHORT_CONV, 6, tp, False, True))
    assert hand_over(context, generation, prompt(40)).status == status


def test_the_model_notices_stale_bytes_beside_a_loaded_prompt(start, monkeypatch):
    monkeypatch.setattr("disagg.vllm._layout.Layout.clear_unloaded", lambda *_: None)
    keys = recurrent(Recurrence.MAMBA2, 6, 1, False, True)
    with pytest.raises(AssertionError, match="reads wrong bytes"):
        hand_over(start("kv_producer", **keys), start("kv_consumer", **keys), prompt(40))


DRAFT = "draft.layers.0.attn"


@pytest.mark.parametrize(("ours", "theirs"), [(True, True), (True, False), (False, True)])
def test_a_drafts_cache_moves_if_both_sides_have_one(start, ours, theirs):
    def engine(role, has_draft, **keys):
        layers = {f"model.layers.{at}.attn": attention(None, keys.get("tp", 1)) for at in range(3)}
        draft = {DRAFT: replace(attention(None, keys.get("tp", 1)), is_draft=True)}
        return start(role, layers=layers | draft if has_draft else layers, **keys)

    context, generation = engine("kv_producer", ours, pp=2), engine("kv_consumer", theirs, tp=2)
    for rank in generation.ranks:
        rank.unchecked = set() if ours else {DRAFT}
    check_both_ways(context, generation)


def test_with_a_draft_an_offer_waits_for_its_own_step_and_no_later_one(start, monkeypatch):
    layers = {"model.layers.0.attn": attention(None), DRAFT: replace(attention(None), is_draft=True)}
    context, word = start("kv_producer", layers=layers), ProgressWord("cpu")
    generation = start("kv_consumer", layers=layers)
    steps = itertools.count(1)
    monkeypatch.setattr("disagg.vllm._streaming.queued_work", lambda _: word.reaches(next(steps)))
    prefill = context.add(prompt(40), {"do_remote_decode": True}, max_tokens=1)
    context.add(prompt(200, seed=1), {"do_remote_decode": True}, max_tokens=1)
    run(prefill.is_finished, context)
    request = generation.add(prompt(40), context.answers[prefill.request_id])
    run(
        lambda: context.workers[0].worker._offers.get(prefill.request_id) and request.num_computed_tokens,
        context,
        generation,
    )
    with pytest.raises(TimeoutError):
        generation.workers[0].worker._loads[request.request_id].session.wait(0.2)
    word.bump()
    run(request.is_finished, context, generation)
    assert outcome(generation, request) == (DONE, 0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {"dcp": 2, "interleave": 16}), ({"dcp": 4, "interleave": 1}, {}), ({"dcp": 2, "interleave": 4}, {"dcp": 4})],
    ids=str,
)
def test_context_parallel_ranks_get_their_own_tokens(start, ours, theirs):
    keys = {"layers": [full(latent())] * 2, "tp": 4}
    check_both_ways(start("kv_producer", **keys | ours), start("kv_consumer", **keys | theirs))


def test_a_server_that_has_slept_sends_and_loads_again(start):
    context, generation = start("kv_producer", tp=2), start("kv_consumer")
    for sleeper in context, generation:
        check_both_ways(context, generation, [40])
        endpoint = sleeper.endpoint
        sleeper.sleep_and_wake()
        assert sleeper.endpoint != endpoint
    check_both_ways(context, generation, [40])


@pytest.mark.parametrize(("change", "status"), [(0, DONE), (1, FAILED)])
def test_a_prompt_of_embeddings_moves_if_they_are_the_same(start, change, status):
    context, generation = (start(role, windows=(None, 33)) for role in ("kv_producer", "kv_consumer"))
    embeds = torch.rand(40, 8).bfloat16()
    params = context.prefill(prompt(40), sampling={"embeds": embeds})
    request = generation.add(prompt(40), params, embeds=embeds + change)
    settle(context, generation)
    assert outcome(generation, request) == (status, 1 - change)


def setting(section, key, value):
    return {"adjust": lambda config: setattr(getattr(config, section), key, value)}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"layers": [SinkFullAttentionManager.layer_config(attention(None).spec, sink_len=16)]}, "SinkFullAttention"),
        ({"layers": [attention(33, tokens_per_state=4)]}, "compressed cache that forgets"),
        ({"layers": [full(latent(tokens_per_state=4))], "tp": 2, "dcp": 2}, "context parallelism over a compressed"),
        ({"module": shuffled, "tp": 2, "dcp": 2}, "--cp-kv-cache-interleave-size 16"),
        ({"layout": "LBHNC", "tp": 2, "dcp": 2}, "--cp-kv-cache-interleave-size 16"),
        (setting("parallel_config", "distributed_executor_backend", "external_launcher"), "external launcher"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_carried_is_refused_at_start(start, keys, named):
    with pytest.raises(UnsupportedError, match=named):
        start("kv_both", **keys)
