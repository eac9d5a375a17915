"""Fixtures for the tests of the scheduler. They import vLLM late, since other tests here run without it."""

import json
import logging
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from engines import HEAD_SIZE, HEADS, HYBRID, MAX_TOKENS
    from vllm.config import ModelConfig

    folder = tmp_path_factory.mktemp("model")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 2 * HEADS * HEAD_SIZE,
        "num_attention_heads": 2 * HEADS,
        "num_key_value_heads": HEADS,
        "num_hidden_layers": len(HYBRID),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float32", max_model_len=MAX_TOKENS)


@pytest.fixture(params=["in turn", "overlapped"])
def start(model, request):
    from engines import Engine

    with ExitStack() as engines:

        def start(role, **keys):
            engine = Engine(model, role, overlap=request.param == "overlapped", **keys)
            engines.callback(engine.shutdown)
            return engine

        yield start


@pytest.fixture
def log(caplog):
    # vLLM's loggers do not propagate.
    logger = logging.getLogger("vllm.disagg")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
