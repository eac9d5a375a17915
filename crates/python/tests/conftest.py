import importlib
import os

import pytest

for variable in ("UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
    os.environ[variable] = "lo"


def absent(what, reason):
    """Skips aloud, or fails where the environment says that `what` must be there."""
    if os.environ.get(f"DISAGG_REQUIRE_{what.upper()}"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture
def need():
    """Imports a library that may be absent. "gpu" gives PyTorch, if it has one."""

    def need(name):
        try:
            library = importlib.import_module("torch" if name == "gpu" else name)
        except ImportError as cause:
            absent(name, f"{name} is absent: {cause}")
        if name == "gpu" and not library.cuda.is_available():
            absent(name, "there is no GPU")
        return library

    return need


@pytest.fixture(params=["cpu", pytest.param("cuda:0", id="gpu")])
def device(request, need):
    need("torch" if request.param == "cpu" else "gpu")
    return request.param
