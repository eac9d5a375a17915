"""Which models and scales exchange caches."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pair import MODEL, PATIENCE, Rank, free_address

import disagg

DEFAULTS = Path(__file__).parents[2] / "disagg-core/src/model/config/defaults.json"
# These bring their own config class.
NOT_IN_TRANSFORMERS = {"kimi_k3", "minimax_m3", "nemotron-nas"}
SMALL = {"model_type": "llama", "num_hidden_layers": 3, "num_attention_heads": 2, "hidden_size": 16}


@pytest.fixture
def read(tmp_path):
    def read(config):
        (tmp_path / "read.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return disagg.Model.from_config(tmp_path / "read.json", "fp32")

    return read


def hand_over(sender, receiver):
    context, generation = Rank(sender), Rank(receiver)
    tx = context.transceiver.send(context.new_params(), context.prefill(9))
    tx.send()
    tx.finish()
    pages = generation.cache.allocate(9)
    generation.transceiver.receive(tx.params, pages).wait(PATIENCE)
    assert generation.wrong_tokens(pages) == []


def test_configs_of_one_shape_refuse_each_other_and_say_why(read):
    with pytest.raises(disagg.MismatchError, match="vocab_size is 100 and 200"):
        hand_over(read(SMALL | {"vocab_size": 100}), read(SMALL | {"vocab_size": 200}))


def test_a_config_pairs_with_its_copy_its_shape_by_hand_and_whatever_has_its_name(read):
    hand_over(read(SMALL), read(SMALL | {"_name_or_path": "elsewhere", "rope_theta": 1e4}))
    hand_over(read(SMALL), MODEL)
    hand_over(read(SMALL).with_identity("one"), read(SMALL | {"vocab_size": 200}).with_identity("one"))


def test_weights_tell_two_models_of_one_config_apart(read):
    base, tuned = (read(SMALL).with_fingerprints({"weights": name}) for name in ("base", "tuned"))
    hand_over(base, read(SMALL))
    with pytest.raises(disagg.MismatchError, match="weights is base and tuned"):
        hand_over(base, tuned)


def start_instance(models):
    """Three pipeline stages."""
    address = free_address()

    def start(rank):
        group = disagg.TcpGroup(address, rank, 3)
        return Rank(models[rank], disagg.Holding.of(MODEL, "pp3", rank), group)

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(start, range(3)))


def test_the_ranks_of_one_instance_compare_identities_with_one_another(read):
    start_instance([MODEL, read(SMALL), read(SMALL)])
    with pytest.raises(disagg.MismatchError, match="rank 1 and rank 2 differ in model identity"):
        start_instance([MODEL, read(SMALL), read(SMALL | {"rope_theta": 5})])


def scaled(scale):
    model = disagg.Model(1, [disagg.Buffer(0, "key", "fp32", 4)])
    tensor = disagg.BufferTensor(0, "key", np.zeros((2, 1, 4, 4), np.float32), scale=scale)
    return disagg.Transceiver(disagg.KvCache(model, [tensor]))


@pytest.mark.parametrize(
    ("ours", "theirs", "refusal"),
    [
        (None, 1.0, None),
        (1.0, None, None),
        (0.5, 0.5, None),
        (None, 0.5, "is not given on .* and 0.5 on"),
        (0.5, None, "is 0.5 on .* and not given on"),
        (0.5, 0.25, "is 0.5 on .* and 0.25 on"),
    ],
)
def test_a_scale_that_one_side_omits_is_one(ours, theirs, refusal):
    context, generation, pages = scaled(ours), scaled(theirs), disagg.Pages(4, [[0]])
    tx = context.send(context.params().with_id(1), pages)
    tx.send()
    tx.finish()
    rx = generation.receive(tx.params, pages)
    if refusal is None:
        rx.wait(PATIENCE)
    else:
        with pytest.raises(disagg.MismatchError, match=refusal):
            rx.wait(PATIENCE)


@pytest.mark.parametrize("scale", [float("nan"), float("inf"), 1e300])
def test_a_scale_that_is_no_number_is_refused_with_its_cache(scale):
    with pytest.raises(disagg.InvalidError, match="layer 0 key: its scale must be a finite number"):
        scaled(scale)


def test_every_familys_defaults_are_those_of_transformers(need, read):
    classes = need("transformers").CONFIG_MAPPING
    for family, listed in json.loads(DEFAULTS.read_text()).items():
        if family in NOT_IN_TRANSFORMERS:
            continue
        # One class has a default width that its default heads do not divide.
        written = {"head_dim": 64} | json.loads(classes[family]().to_json_string(use_diff=False))
        # The buffers' shapes need these.
        sizes = {"hidden_size", "num_attention_heads", "kv_lora_rank"}
        sparse = {key: value for key, value in written.items() if key in sizes or key not in listed}
        assert read(sparse).identity == read(written).identity, family


def test_a_real_config_keeps_its_identity_when_transformers_saves_it_again(need, read, tmp_path):
    transformers = need("transformers")
    if not (folder := os.environ.get("DISAGG_TEST_MODELS")):
        pytest.skip("DISAGG_TEST_MODELS names no folder of real configs")
    files = sorted(Path(folder).glob("*.json"))
    assert files
    for file in files:
        keys = json.loads(file.read_text())
        if keys["model_type"] in NOT_IN_TRANSFORMERS:
            continue
        config = transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(keys)
        config.save_pretrained(tmp_path)
        assert disagg.Model.from_config(tmp_path, "fp32") == read(file.read_text()), file.name
