"""The manifests, before a real API server and before the real parsers of their commands."""

import json
import re

import pytest
from manifests import COMPONENTS, DEPLOY, ROOT, Manifests, rendered
from pods import IMAGE_UCX

APPLY = ["apply", "--dry-run=server", "--validate=strict", "-f-"]
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


@pytest.mark.parametrize("components", COMPONENTS, ids=str)
def test_the_api_server_accepts_them_and_only_the_components_need_privileges(control_plane, components):
    applied = control_plane.attempt(*APPLY, stdin=rendered(*components))
    assert applied.returncode == 0, applied.stderr
    assert applied.stdout.count("(server dry run)") == len(Manifests(*components).objects)
    if components:
        assert 'would violate PodSecurity "restricted' in applied.stderr
    else:
        assert applied.stderr == ""


def test_the_api_server_accepts_the_policy_for_benchmarks(control_plane):
    control_plane.kubectl(*APPLY, stdin=(DEPLOY / "kubernetes/bench-policy.yaml").read_text())


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("readinessProbe:", "readynessProbe:", "unknown field"),
        ("endPort: 7463", "endPort: 7399", "must be greater than or equal"),
        ("status.podIP", "status.podIp", "status.podIp"),
    ],
)
def test_the_api_server_refuses_a_mistake(control_plane, right, wrong, complaint):
    applied = control_plane.attempt(*APPLY, stdin=rendered().replace(right, wrong))
    assert applied.returncode != 0
    assert complaint in applied.stderr


def test_the_policy_opens_just_the_ports_that_ranks_may_take(node_with):
    node = node_with()
    rules = node.manifests.named("NetworkPolicy", "servers")["spec"]["ingress"]
    ranges = [f"{port['port']}-{port['endPort']}" for rule in rules for port in rule["ports"] if "endPort" in port]
    assert ranges == [node.pod("prefill").variables["DISAGG_PORTS"]]


@pytest.mark.parametrize(("pool", "role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_vllm_reads_the_arguments_and_has_time_to_drain(node_with, monkeypatch, pool, role):
    import vllm.platforms
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from disagg.vllm.connector import DisaggConnector

    # vLLM cannot list its defaults without a device.
    monkeypatch.setattr(vllm.platforms.current_platform, "device_type", CpuPlatform.device_type)
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    pod = node_with().pod(pool)
    program, *words = pod.command
    arguments = parser.parse_args(words)
    ServeSubcommand().validate(arguments)

    assert (program, arguments.model_tag) == ("vllm", pod.variables["MODEL"])
    assert arguments.kv_transfer_config.kv_role == role
    assert KVConnectorFactory.get_connector_class(arguments.kv_transfer_config) is DisaggConnector
    assert arguments.port == pod.port("http")
    assert arguments.tensor_parallel_size == pod.container["resources"]["limits"]["nvidia.com/gpu"]
    sleep = pod.container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert 0 < arguments.shutdown_timeout < pod.spec["terminationGracePeriodSeconds"] - sleep
    with pytest.raises(SystemExit):
        parser.parse_args([*words, "--shutdown-timeuot=1"])


def test_the_image_has_the_releases_that_the_project_is_tested_with():
    from disagg.vllm._releases import RELEASES

    def in_dockerfile(pattern):
        return re.search(pattern, DOCKERFILE)[1]

    assert in_dockerfile(r"vllm-openai:v(\d+\.\d+)") in RELEASES
    rust = in_dockerfile(r"FROM rust:([0-9.]+)")
    assert f'rust-version = "{rust}"' in (ROOT / "Cargo.toml").read_text()
    assert in_dockerfile(r"(vllm-router==\S+)") in (ROOT / "scripts/check-vllm.sh").read_text()
    assert in_dockerfile(r"COPY --from=ucx \S+ (\S+)") == IMAGE_UCX
    assert IMAGE_UCX in json.dumps(Manifests("rdma").of_kind("ConfigMap"))
