"""Small seeded models of each family, whose cache goes from two ranks to one through the pages that its config describes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pair import PATIENCE, free_address

import disagg

PROMPT_TOKENS, NEW_TOKENS = 61, 16
SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 500,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # With the usual small and tied weights, a token would hardly depend on those before it.
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}
HYBRID = {
    "model_type": "qwen3_next",
    "mlp_only_layers": [0, 1, 2, 3],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
MLA = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "head_dim": 8,
    "first_k_dense_replace": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
CHUNKED = {"model_type": "llama4_text", "attention_chunk_size": 24, "moe_layers": [], "intermediate_size_mlp": 64}
WINDOWED = {"model_type": "gemma3_text", "sliding_window": 24, "sliding_window_pattern": 2}
ROW = 2 * 2 * 16 * 4


def rows(layer, buffers):
    """For each buffer, the views of transformers' cache that make up its rows, as (heads, last tokens, values)."""
    if hasattr(layer, "keys"):
        keys, values = layer.keys[0], layer.values[0]
        return [{"key": [keys], "value": [values], "latent": [keys, values]}[buffer.role] for buffer in buffers]
    # The convolution's oldest column is never read again.
    columns = layer.conv_states[0][0, :, 1:]
    sections = [buffer for buffer in buffers if buffer.role != "ssm_state"]
    pieces = columns.split([buffer.heads * buffer.values // columns.shape[1] for buffer in sections])
    states = {buffer.role: piece for buffer, piece in zip(sections, pieces, strict=True)}
    states["ssm_state"] = layer.recurrent_states[0][0].flatten(0, 1)
    by_head = [states[buffer.role].unflatten(0, (buffer.heads, 1, -1)) for buffer in buffers]
    return [list(state.unbind(2)) for state in by_head]


def cells(torch, cache, holding, pages, past):
    """Each piece of a row that a rank's pages hold, with the same piece of transformers' cache."""
    for number, layer in enumerate(past.layers):
        buffers = [buffer for buffer in cache.model.buffers if buffer.layer == number]
        for buffer, parts in zip(buffers, rows(layer, buffers), strict=True):
            pool, heads = torch.from_dlpack(cache.tensor(number, buffer.role)), holding.heads(buffer)
            blocks, kept = pages.blocks[cache.group(number, buffer.role)], parts[0].shape[1]
            for index in range(kept):
                token = pages.tokens - kept + index if hasattr(layer, "keys") else 0
                if (block := blocks[token // pool.shape[2]]) is not None:
                    ours = pool[block, :, token % pool.shape[2]].split([part.shape[2] for part in parts], 1)
                    yield from zip(ours, (part[heads.start : heads.stop, index] for part in parts), strict=True)


def hand_over(torch, described, source, target):
    """Returns the bytes that moved."""
    address, params = free_address(), disagg.RequestParams().with_id(1).with_nonce()

    def offer(rank):
        holding = disagg.Holding.of(described, "tp2", rank)
        cache = disagg.KvCacheManager(described, holding, capacity_tokens=256, block_tokens=16)
        pages = cache.allocate(PROMPT_TOKENS)
        for ours, theirs in cells(torch, cache, holding, pages, source):
            ours.copy_(theirs)
        transceiver = disagg.Transceiver(cache, disagg.TcpGroup(address, rank, 2))
        tx = transceiver.send(params, pages)
        tx.send()
        tx.finish()
        return transceiver, tx

    with ThreadPoolExecutor(2) as threads:
        senders = list(threads.map(offer, range(2)))
    cache = disagg.KvCacheManager(described, capacity_tokens=256, block_tokens=6, layout="layers-nhd")
    cache.shuffle_free_pages(1)
    receiver, pages = disagg.Transceiver(cache), cache.allocate(PROMPT_TOKENS)
    rx = receiver.receive(senders[0][1].params, pages)
    rx.wait(PATIENCE)
    for ours, theirs in cells(torch, cache, disagg.Holding.of(described, "tp1", 0), pages, target):
        theirs.copy_(ours)
    return rx.status().bytes


@pytest.mark.parametrize(
    ("family", "moved"),
    [
        # The next token reads the 13 of its chunk, or the 23 of its window.
        pytest.param(HYBRID, 61 * ROW + 3 * (4 * 8 * 16 + 96 * 3) * 4, id="hybrid"),
        pytest.param(MLA, 4 * 61 * (32 + 8) * 4, id="mla"),
        pytest.param(CHUNKED, (61 + 3 * 13) * ROW, id="chunked"),
        pytest.param(WINDOWED, (2 * 61 + 2 * 23) * ROW, id="windowed"),
    ],
)
def test_each_family_gives_the_same_greedy_tokens_divided_as_undivided(need, tmp_path, family, moved):
    torch, transformers = need("torch"), need("transformers")
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(**SMALL | family)
    config.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    prompt, other_prompt = torch.randint(config.vocab_size, [2, 1, PROMPT_TOKENS])
    prefilled = model(prompt, use_cache=True)

    def greedy(past):
        steps = [prefilled.logits[:, -1:]]
        while len(steps) < NEW_TOKENS:
            steps.append(model(steps[-1].argmax(-1), past_key_values=past, use_cache=True).logits)
        return torch.cat(steps, 1)

    # The decoder starts from another prompt's cache, so whatever does not arrive is wrong.
    received, stale = (model(other_prompt, use_cache=True).past_key_values for _ in range(2))
    described = disagg.Model.from_config(tmp_path, "fp32")
    assert hand_over(torch, described, prefilled.past_key_values, received) == moved
    divided, undivided = greedy(received), greedy(prefilled.past_key_values)
    assert divided.argmax(-1).tolist() == undivided.argmax(-1).tolist()
    assert torch.equal(divided, undivided)
    assert greedy(stale).argmax(-1).tolist() != undivided.argmax(-1).tolist()
