"""The same weights have the same fingerprints however they are stored or divided, and other weights do not."""

import json
import time

import pytest
from needs import require

require("torch", "DISAGG_REQUIRE_TORCH")
require("safetensors", "DISAGG_REQUIRE_TRANSFORMERS")

import torch
from ranks import on_ranks
from safetensors.torch import save_file

from disagg.fingerprints import of_checkpoint, of_config, of_weights


def weights():
    draw = torch.Generator().manual_seed(1)
    shapes = {"embed": (100, 96), "layers.0.up": (96, 192), "layers.1.up": (96, 192), "layers.1.norm": (96,)}
    return {name: torch.randn(shape, generator=draw).bfloat16() for name, shape in shapes.items()}


def differing(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [name for name in ours if ours[name] != theirs[name]]


def test_loaded_weights_match_when_split_padded_replicated_or_widened(device):
    whole = weights()
    padded = torch.cat([whole["embed"], torch.zeros(20, 96)])

    def of_rank(group):
        held = {"embed": padded.chunk(3)[group.rank], "layers.1.norm": whole["layers.1.norm"]}
        held["layers.0.up"] = whole["layers.0.up"].chunk(3, dim=1)[group.rank].t()
        if group.rank == 2:
            held["layers.1.up"] = whole["layers.1.up"]
        return of_weights([(name, weight.to(device)) for name, weight in held.items()], group)

    assert on_ranks(3, of_rank) == [of_weights(whole.items())] * 3


def test_a_fused_weight_matches_when_ranks_share_only_a_part_of_it():
    queries, keys = torch.randn(8, 16), torch.randn(4, 16)

    def of_rank(group):
        return of_weights([("qk", queries.chunk(4)[group.rank]), ("qk", keys.chunk(2)[group.rank // 2])], group)

    assert on_ranks(4, of_rank)[0] == of_weights([("qk", torch.cat([queries, keys]))])


def test_one_step_in_one_loaded_value_shows_even_if_another_steps_back():
    tuned = weights()
    bits = tuned["layers.1.up"].view(torch.int16)
    bits[40, 7] += 1
    assert differing(of_weights(weights().items()), of_weights(tuned.items())) == ["the loaded layers.*.up"]
    bits[41, 7] -= 1
    assert differing(of_weights(weights().items()), of_weights(tuned.items())) == ["the loaded layers.*.up"]


def test_a_weight_larger_than_a_chunk_is_read_to_its_end():
    weight = torch.ones(1100, 4096)
    before = of_weights([("large", weight)])
    weight[-1, -1] = 2
    assert of_weights([("large", weight)]) != before


def save(folder, tensors, files=1):
    folder.mkdir(exist_ok=True)
    places = {name: f"part-{number % files}.safetensors" for number, name in enumerate(tensors)}
    if files == 1:
        places = dict.fromkeys(tensors, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    return folder


def test_a_checkpoint_matches_in_other_files_and_a_wider_type_on_any_number_of_ranks(tmp_path):
    expected = of_checkpoint(save(tmp_path / "one", weights()), torch.bfloat16)
    assert len(expected) == 3
    wide = save(tmp_path / "three", {name: weight.float() for name, weight in weights().items()}, files=3)
    for ranks in (1, 2, 4):
        assert on_ranks(ranks, lambda group: of_checkpoint(wide, torch.bfloat16, group)) == [expected] * ranks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
@pytest.mark.parametrize("change", [lambda weight: weight * 1.5, lambda weight: weight.flip(0)])
def test_a_checkpoint_with_one_changed_tensor_differs(tmp_path, dtype, change):
    base = {name: (weight * 9).to(dtype) for name, weight in weights().items()}
    tuned = base | {"layers.0.up": change(weights()["layers.0.up"] * 9).to(dtype)}
    before = of_checkpoint(save(tmp_path, base), torch.bfloat16)
    assert differing(before, of_checkpoint(save(tmp_path, tuned), torch.bfloat16)) == ["the checkpoint's layers.*.up"]


@pytest.mark.parametrize("name", ["consolidated.safetensors", "weights-00001-of-00001.safetensors"])
def test_a_checkpoint_needs_neither_an_index_nor_the_usual_name(tmp_path, name):
    expected = of_checkpoint(save(tmp_path, weights()), torch.bfloat16)
    (tmp_path / "model.safetensors").rename(tmp_path / name)
    assert of_checkpoint(tmp_path, torch.bfloat16) == expected != {}


def test_files_that_changed_after_the_load_give_no_fingerprints(tmp_path):
    an_hour_ago = time.time() - 3600
    save(tmp_path, weights())
    assert of_checkpoint(tmp_path, torch.bfloat16, loaded_at=an_hour_ago) == {}
    assert of_checkpoint(tmp_path, torch.bfloat16, loaded_at=time.time() + 1)


@pytest.mark.parametrize("content", [None, b"", b"\xff" * 9, b"\2" + bytes(7) + b"[]", b"\7" + bytes(7) + b'{"a":1}'])
def test_a_checkpoint_that_one_rank_cannot_read_gives_no_rank_fingerprints(tmp_path, content):
    save(tmp_path, weights(), files=2)
    (tmp_path / "part-1.safetensors").unlink()
    if content is not None:
        (tmp_path / "part-1.safetensors").write_bytes(content)
    assert on_ranks(2, lambda group: of_checkpoint(tmp_path, torch.bfloat16, group)) == [{}, {}]


def test_a_config_counts_by_what_shapes_the_cache():
    base = {"a_new_familys_key": 1, "rope_parameters": {"rope_type": "linear", "rope_theta": 1000000}}
    respelt = {"rope_parameters": {"rope_theta": 1e6, "type": "linear", "rope_type": "linear"}, "is_causal": True}
    inert = {"_name_or_path": "/a", "transformers_version": "9", "eos_token_id": 3, "max_position_embeddings": 7}
    assert of_config(base | respelt | inert) == of_config(base)
    for key, value in {"a_new_familys_key": 2, "rope_parameters": {"rope_theta": 10}, "is_causal": False}.items():
        assert differing(of_config(base), of_config(base | {key: value})) == [f"the config's {key}"]
    dynamic = [{"rope_parameters": {"rope_type": "dynamic"}, "max_position_embeddings": length} for length in (1, 2)]
    assert of_config(dynamic[0]) != of_config(dynamic[1])
