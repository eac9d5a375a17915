"""Dynamo's recipes, with only the connector's module added to their transfer configuration."""

import pytest
from engines import DONE, MODULE, Engine, call_at_once, hand_over, model_config, outcome, prompt, settle
from recipes import RECIPES, kernel_block_sizes, layers, nixl

MAX_TOKENS = 8192


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_config(tmp_path_factory.mktemp("model"), MAX_TOKENS)


def with_our_module(transfer):
    if transfer["kv_connector"] != "MultiConnector":
        return transfer | MODULE
    # Its other connector offloads to hundreds of gigabytes of pinned memory.
    ours = transfer["kv_connector_extra_config"]["connectors"][0]
    return transfer | {"kv_connector_extra_config": {"connectors": [ours | MODULE]}}


def is_shuffled(recipe, name):
    """These pages hold all their values first, and then all their scales."""
    is_packed_v4 = recipe.architecture == "deepseek_v4" and not name.endswith("state_cache")
    return is_packed_v4 or name.endswith("indexer.k_cache")


def engine(model, recipe, side):
    held = layers(recipe, side)
    largest_block = max(layer.spec.block_size for layer in held.values() if layer.spec.block_size < MAX_TOKENS)
    return Engine(
        model,
        None,
        layers=held,
        tp=side.tp,
        blocks=40 if largest_block > 256 else 600,
        step_tokens=max(256, largest_block),
        kernel_blocks=lambda plan: kernel_block_sizes(recipe, plan),
        layout=recipe.layout,
        overlap=side.async_scheduling is not False,
        prefixes=side.prefix_caching,
        hybrid_manager=side.hybrid_manager is not False,
        module=lambda name: {"heads": recipe.kv_heads, "shuffles": is_shuffled(recipe, name)},
        is_channels_first=side.env.get("VLLM_SSM_CONV_STATE_LAYOUT") == "DS",
        transfer=with_our_module(side.transfer or nixl()),
    ), largest_block


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_the_connector_takes_a_recipes_options_and_moves_its_cache(model, recipe):
    context, block = engine(model, recipe, recipe.prefill)
    generation, _ = engine(model, recipe, recipe.decode)
    try:
        for rank in generation.ranks:
            rank.unchecked = set(rank.tensors) - set(context.ranks[0].tensors)
        length = max(block, 256) + 139
        status, computed = outcome(generation, hand_over(context, generation, prompt(length), max_tokens=2))
        assert (status, computed <= 1) == (DONE, True)
        _, request = call_at_once(context, generation, prompt(length, seed=1), max_tokens=2)
        settle(context, generation)
        assert outcome(generation, request) == (DONE, 0)
    finally:
        context.shutdown()
        generation.shutdown()
