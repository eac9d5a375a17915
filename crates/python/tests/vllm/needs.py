"""Skips the tests that lack something, unless the environment says that it must be there."""

import os
from importlib.metadata import distributions

import pytest


def require(available, what, variable):
    if not available:
        if os.environ.get(variable):
            pytest.fail(f"{variable} is set, but there is no {what}", pytrace=False)
        pytest.skip(f"there is no {what}", allow_module_level=True)


def require_package(name):
    require(any(distributions(name=name)), f"{name} package", "DISAGG_REQUIRE_VLLM")
