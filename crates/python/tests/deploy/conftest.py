"""These fixtures import late, since the folder is skipped where its tools are absent."""

from contextlib import ExitStack

import pytest


@pytest.fixture(scope="session")
def bridge():
    from pods import make_bridge

    make_bridge()


@pytest.fixture(scope="session")
def control_plane(bridge, tmp_path_factory):
    from control_plane import ControlPlane
    from manifests import Manifests

    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        plane.start()
        namespace = Manifests().namespace
        plane.kubectl("create", "namespace", namespace)
        plane.kubectl("-n", namespace, "create", "serviceaccount", "default")
        plane.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
        yield plane


@pytest.fixture
def node_with(bridge, tmp_path):
    """Makes a node for the manifests with these components."""
    from manifests import Manifests
    from pods import Node

    with ExitStack() as nodes:
        yield lambda *components: nodes.enter_context(Node(Manifests(*components), tmp_path))
