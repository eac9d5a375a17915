"""Fixtures for the tests of the scheduler. They import vLLM late, since other tests here run without it."""

import logging
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from engines import model_config

    return model_config(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=["step by step", "overlapped"])
def start(model, request):
    from engines import Engine

    with ExitStack() as engines:

        def start(role, model=model, **keys):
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
