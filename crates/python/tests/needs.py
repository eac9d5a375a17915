"""Skips a module that lacks a package, unless the environment says that it must be there."""

import os
from importlib.metadata import distributions

import pytest


def require(package, variable):
    # Importing proves nothing, since this folder would pass for vLLM.
    if not any(distributions(name=package)):
        if os.environ.get(variable):
            pytest.fail(f"{variable} is set, but {package} is absent", pytrace=False)
        pytest.skip(f"{package} is absent", allow_module_level=True)
