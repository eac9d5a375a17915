"""Real ranks, each side in a pod's namespaces, with the manifests' settings and behind their network policy."""

import json
import os
import sys

import pytest
from manifests import COMPONENTS, DEPLOY, objects_in
from pod_ranks import Ranks

DISAGG = os.environ["DISAGG_BIN"]
OLD = "the secret before the rotation"
NEW = "the secret after the rotation"

# It prints the ports whose connection is not dropped. Where nobody listens, an open port refuses at once.
SCAN = """
import socket, sys
for port in sys.argv[2:]:
    try:
        socket.create_connection((sys.argv[1], port), 0.3)
    except TimeoutError:
        continue
    except ConnectionRefusedError:
        pass
    print(port)
"""


@pytest.mark.parametrize("components", COMPONENTS, ids=str)
def test_a_request_moves_between_two_pods_with_every_byte_right(node_with, components):
    node = node_with(*components)
    prefill = node.pod("prefill")
    decode = node.pod("decode")
    received = Ranks(decode, 1).receive_from(Ranks(prefill, 2))

    assert received.get("wrong_tokens") == [], received
    assert {peer["endpoint"] for peer in received["peers"]} == {f"{prefill.ip}:7400", f"{prefill.ip}:7401"}
    expected = ("local", "mapped") if "same-node" in components else ("tcp", "staged")
    for peer in received["peers"]:
        assert peer["encrypted"]
        assert (peer["link"]["transport"], peer["link"]["path"]) == expected
        assert not peer["link"]["fallback"]
    assert "is no setting" not in prefill.log.read_text() + decode.log.read_text()


def test_without_the_shared_directory_the_same_pods_use_tcp(node_with):
    node = node_with("same-node")
    decode = node.pod("decode")
    del decode.variables["DISAGG_SHARED_DIRECTORY"]
    received = Ranks(decode, 1).receive_from(Ranks(node.pod("prefill"), 1))
    assert [peer["link"]["transport"] for peer in received["peers"]] == ["tcp"]


def test_a_rank_on_a_port_that_the_policy_omits_cannot_be_reached(node_with):
    node = node_with()
    prefill = node.pod("prefill")
    decode = Ranks(node.pod("decode"), 1, DISAGG_CONNECT_TIMEOUT_MS=1000)
    assert f"{prefill.ip}:7464" in decode.receive_from(Ranks(prefill, 1, DISAGG_PORTS="7464"))["error"]


def test_the_policy_admits_each_caller_to_its_own_ports_alone(node_with):
    node = node_with()
    prefill = node.pod("prefill")
    router = node.pod("router")
    neighbour = node.stranger(node.manifests.namespace)
    outsider = node.stranger("default")
    for caller, called, expected in [
        (node.pod("decode"), prefill, ["7400"]),
        (router, prefill, ["8000"]),
        (node.stranger("monitoring"), prefill, ["8000"]),
        (neighbour, prefill, []),
        (outsider, prefill, []),
        (neighbour, router, ["8000"]),
        (outsider, router, []),
    ]:
        assert caller.run(sys.executable, "-c", SCAN, called.ip, 7400, 8000).split() == expected, caller.name


def test_the_secret_rotates_with_no_restart(node_with):
    node = node_with()
    pod = node.pod("prefill", [OLD])
    prefill = Ranks(pod, 1)

    def error_with(secret):
        received = Ranks(node.pod("decode", [secret]), 1).receive_from(prefill)
        assert not received.get("wrong_tokens")
        return received.get("error")

    assert "cluster secrets differ" in error_with(NEW)
    pod.set_secrets(OLD, NEW)
    assert error_with(OLD) is None
    assert error_with(NEW) is None
    pod.set_secrets(NEW)
    assert "cluster secrets differ" in error_with(OLD)


def test_ucx_and_its_card_drivers_load_after_the_systems_verbs_library(node_with):
    pod = node_with("rdma").pod("prefill")
    driver = os.path.join(os.path.dirname(pod.variables["DISAGG_UCX_LIBRARY"]), "ucx/libuct_ib_mlx5.so")
    load = [sys.executable, "-c", f"from ctypes import CDLL; CDLL('libibverbs.so.1'); CDLL('{driver}')"]
    pod.run(*load)
    assert pod.start(*load, LD_PRELOAD="").wait() != 0, "the system's library is new enough, so this proves nothing"
    report = json.loads(pod.run(DISAGG, "doctor", "--transport", "ucx", "--json"))
    assert [found["works"] for found in report["transports"]] == [True]


def test_doctor_and_bench_run_in_pods_that_are_serving(node_with):
    node = node_with()
    prefill = node.pod("prefill")
    decode = node.pod("decode")
    assert Ranks(decode, 1).receive_from(Ranks(prefill, 2))["wrong_tokens"] == []

    assert [found["works"] for found in json.loads(decode.run(DISAGG, "doctor", "--json"))["transports"]] == [True]
    peers = json.loads(decode.run(DISAGG, "doctor", "--peer", f"{prefill.ip}:7400", "--json"))["peers"]
    assert [peer["link"]["transport"] for peer in peers] == ["tcp", "tcp"]

    node.policies += objects_in((DEPLOY / "kubernetes/bench-policy.yaml").read_text())
    node.enforce_policies()
    bench = f"{DISAGG} bench --ctx tp1 --gen tp1 --tokens 64 --requests 2 --rendezvous {prefill.ip}:7399 --json".split()
    first = prefill.start(*bench, RANK=0, WORLD_SIZE=2)
    decode.run(*bench, RANK=1, WORLD_SIZE=2)
    assert json.loads(prefill.output(first))["verified"]
