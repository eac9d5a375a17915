"""Under vLLM's real scheduler, a decoder takes only the cache of its own model, adapter and prompt."""

import copy
import json

import pytest
from engines import DONE, FAILED, prompt, run, settle

# isort: split
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from disagg._plugins.errors import UnsupportedError


class Loaded(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8).requires_grad_(False) for _ in range(2))

    def load_weights(self, weights):
        for name, weight in weights:
            self.get_parameter(name).data.copy_(weight)


def model_config(**changes):
    """Keys of the text config, or else of vLLM's own."""

    def adjust(config):
        config.model_config = model = copy.deepcopy(config.model_config)
        for key, value in changes.items():
            setattr(model.hf_text_config if hasattr(model.hf_text_config, key) else model, key, value)

    return adjust


def computed(context, generation, seed=0, **keys):
    """The outcome of a prompt of 40 tokens, and how many of them the decoder computed."""
    tokens = prompt(40, seed)
    request = generation.add(tokens, context.prefill(tokens, **keys.pop("prefill", {})), **keys)
    settle(context, generation)
    return request.status, generation.computed[request.request_id]


def test_other_weights_under_one_name_are_refused_and_leave_no_prefix(start, log):
    context, generation = start("kv_producer", loaded=Loaded(1)), start("kv_consumer", loaded=Loaded(2))
    assert computed(context, generation) == (FAILED, 0)
    assert "the loaded layers.*.weight is" in log.text
    alone = generation.add(prompt(40))
    settle(generation)
    assert generation.computed[alone.request_id] == 40


def test_the_same_weights_pass_under_another_name_and_parallelism(start):
    context = start("kv_producer", loaded=Loaded(), tp=2, pp=2, adjust=model_config(served_model_name="blue"))
    assert computed(context, start("kv_consumer", loaded=Loaded())) == (DONE, 0)


def test_an_override_of_the_config_is_refused_by_its_key(start, log):
    context = start("kv_producer", adjust=model_config(rms_norm_eps=0.5))
    assert computed(context, start("kv_consumer")) == (FAILED, 0)
    assert "the config's rms_norm_eps is 0.5 and 1e-06" in log.text


@pytest.mark.parametrize(("length", "outcome"), [(200, DONE), (100, FAILED)])
def test_long_rope_pairs_only_servers_that_take_the_same_factors(start, length, outcome):
    rotary = {"rope_type": "longrope", "original_max_position_embeddings": 128}
    context = start("kv_producer", adjust=model_config(rope_parameters=rotary, max_model_len=length))
    assert computed(context, start("kv_consumer", adjust=model_config(rope_parameters=rotary)))[0] == outcome


@pytest.mark.parametrize(("theirs", "outcome"), [("prod", DONE), ("test", FAILED), ("", FAILED)])
def test_an_explicit_identity_overrides_the_fingerprints(start, theirs, outcome):
    context = start("kv_producer", loaded=Loaded(1), model_identity="prod")
    assert computed(context, start("kv_consumer", loaded=Loaded(2), model_identity=theirs))[0] == outcome


def test_an_identity_that_is_no_string_is_refused(start):
    with pytest.raises(ValueError, match="`model_identity` must be a string"):
        start("kv_both", model_identity=7)


UPDATES = {
    "by its loader": lambda model: model.load_weights(Loaded(5).named_parameters()),
    "in place": lambda model: model.layers[1].weight.mul_(2),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("side", [0, 1], ids=["producer", "consumer"])
@pytest.mark.parametrize(("identity", "outcome"), [("", FAILED), ("in step", DONE)])
def test_weights_that_change_later_stop_transfers_unless_the_operator_vouches(
    start, log, update, side, identity, outcome
):
    engines = [start(role, loaded=Loaded(), model_identity=identity) for role in ("kv_producer", "kv_consumer")]
    assert computed(*engines) == (DONE, 0)
    UPDATES[update](engines[side].get_model())
    assert computed(*engines, seed=1)[0] == outcome
    assert ("weights have changed since it started" in log.text) == (outcome == FAILED)


def test_quantised_weights_are_told_apart_by_their_checkpoint(start, log, tmp_path):
    def serve(role, name, value):
        (tmp_path / name).mkdir(exist_ok=True)
        save_file({"layers.0.qweight": torch.full((64,), value)}, tmp_path / name / "model.safetensors")
        return start(role, loaded=Loaded(), adjust=model_config(model=str(tmp_path / name), quantization="awq"))

    generation = serve("kv_consumer", "prod", 1)
    assert computed(serve("kv_producer", "copy", 1), generation) == (DONE, 0)
    assert computed(serve("kv_producer", "prod", 2), generation, seed=1) == (FAILED, 0)
    assert "the checkpoint's layers.*.qweight is" in log.text


def test_quantised_weights_without_their_files_need_an_identity(start):
    with pytest.raises(UnsupportedError, match="set one `model_identity`"):
        start("kv_both", adjust=model_config(quantization="awq"))
    start("kv_both", adjust=model_config(quantization="awq"), model_identity="prod")


def test_experts_without_their_files_need_an_identity(start):
    mixture = Loaded()
    mixture.experts = torch.nn.Linear(8, 8).requires_grad_(False)
    with pytest.raises(UnsupportedError, match="expert weights"):
        start("kv_both", loaded=mixture)
    start("kv_both", loaded=mixture, model_identity="prod")


def test_an_adapter_counts_by_its_files_and_not_by_its_name(start, tmp_path):
    def adapter(name, folder, weights, number, alpha=8):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": alpha}))
        (tmp_path / folder / "new").write_bytes(weights)
        (tmp_path / folder / "new").replace(tmp_path / folder / "adapter_model.safetensors")
        return LoRARequest(name, number, str(tmp_path / folder))

    def outcome(theirs, seed):
        return computed(context, generation, seed, prefill={"adapter": ours}, adapter=theirs)[0]

    context, generation, ours = start("kv_producer"), start("kv_consumer"), adapter("sql", "a", b"one", 1)
    assert outcome(adapter("renamed", "b", b"one", 1), 1) == DONE
    assert outcome(adapter("sql", "c", b"two", 2), 2) == FAILED
    assert outcome(adapter("sql", "d", b"one", 3, alpha=16), 3) == FAILED
    # The decoder may or may not have read these again.
    assert outcome(adapter("renamed", "b", b"two", 1), 4) == FAILED
    assert outcome(adapter("sql", "c", b"one", 2), 5) == FAILED


SEVEN = {"disagg": {"disagg_request_id": 7}}


def test_a_client_may_repeat_its_id_after_a_request_and_beside_one(start):
    context, generation = start("kv_producer", tp=2), start("kv_consumer", tp=3)
    assert computed(context, generation, prefill=SEVEN) == (DONE, 0)
    answers = {seed: context.prefill(prompt(40, seed), **SEVEN) for seed in (1, 2)}
    requests = [generation.add(prompt(40, seed), answer) for seed, answer in answers.items()]
    settle(context, generation)
    assert [(request.status, generation.computed[request.request_id]) for request in requests] == [(DONE, 0)] * 2


def test_an_old_answer_does_not_claim_a_later_prefill_with_its_id(start):
    context, generation = start("kv_producer"), start("kv_consumer")
    old = context.prefill(prompt(40), **SEVEN)
    context.add([0], {"withdraw": True} | SEVEN, max_tokens=1)
    settle(context)
    new = context.prefill(prompt(40), **SEVEN)
    stale = generation.add(prompt(40), old)
    run(stale.is_finished, context, generation)
    request = generation.add(prompt(40), new)
    settle(context, generation)
    assert (stale.status, request.status, generation.computed[request.request_id]) == (FAILED, DONE, 0)


def test_two_producers_may_use_one_id_at_one_decoder(start):
    contexts, generation = [start("kv_producer"), start("kv_producer")], start("kv_consumer")
    requests = [
        generation.add(prompt(40, seed), context.prefill(prompt(40, seed), **SEVEN))
        for seed, context in enumerate(contexts)
    ]
    settle(*contexts, generation)
    assert [(request.status, generation.computed[request.request_id]) for request in requests] == [(DONE, 0)] * 2


def as_doubles(keys):
    return json.loads(json.dumps(keys), parse_int=float)


def test_parameters_survive_a_hop_that_makes_doubles_of_their_numbers(start):
    context, generation = start("kv_producer"), start("kv_consumer")
    largest = as_doubles({"disagg": {"disagg_request_id": 2**53 - 1}})
    context.prefill(prompt(40, seed=1), **largest)
    context.add([0], {"withdraw": True} | largest, max_tokens=1)
    request = generation.add(prompt(40), as_doubles(context.prefill(prompt(40))))
    settle(context, generation)
    assert (request.status, generation.computed[request.request_id]) == (DONE, 0)
