"""The manifests' own commands: real vLLM servers on the CPU, the real router and Prometheus, and a real API server."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest
from exporters import page
from manifests import DEPLOY, rendered
from processes import wait_for
from prompts import STORY
from queries import ALERTS, TARGETS, expanded
from servers import install_platform

if not os.environ.get("DISAGG_TEST_VLLM_KERNELS"):
    pytest.skip("these take minutes; run scripts/check-deploy.sh servers", allow_module_level=True)

ON_THE_CPU = f"--enforce-eager --dtype float32 --max-model-len 1024 --kv-cache-memory-bytes {256 << 20}".split()


def start(pod, *flags, **variables):
    """Its standard output joins its log."""
    return pod.start("sh", "-c", 'exec "$@" >&2', "-", *pod.command, *flags, **variables)


def start_server(pod):
    from huggingface_hub.constants import HF_HUB_CACHE

    install_platform(pod.folder)
    return start(
        pod,
        *ON_THE_CPU,
        PYTHONPATH=pod.folder,
        DISAGG_TEST_VLLM_KERNELS=os.environ["DISAGG_TEST_VLLM_KERNELS"],
        HF_HUB_CACHE=HF_HUB_CACHE,
        HF_HUB_OFFLINE=1,
        OMP_NUM_THREADS=1,
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_NO_USAGE_STATS=1,
    )


def url_of(pod):
    return f"http://{pod.ip}:{pod.port('http')}"


def wait_for_probe(pod, process, probe):
    target = pod.container[probe]["httpGet"]

    def passes():
        assert process.poll() is None, pod.log.read_text()[-6000:]
        with suppress(OSError):
            page(f"http://{pod.ip}:{pod.port(target['port'])}{target['path']}")
            return True

    wait_for(passes, f"the {probe} of {pod.name}")


def complete(pod, **keys):
    body = {"prompt": STORY + "The name of the keeper's brother is", "temperature": 0, "max_tokens": 12} | keys
    headers = {"Content-Type": "application/json"}
    return urlopen(Request(url_of(pod) + "/v1/completions", json.dumps(body).encode(), headers), timeout=300)


def answer_of(pod, **keys):
    with complete(pod, **keys) as answer:
        return json.load(answer)


def start_prometheus(node, control_plane):
    """Returns a function that calls its API."""
    pod = node.stranger("monitoring")
    control_plane.kubectl("create", "namespace", "monitoring")
    control_plane.kubectl("-n", "monitoring", "create", "serviceaccount", "prometheus")
    # It needs what the router needs: to list and watch the pods.
    binding = "create rolebinding prometheus --role=router --serviceaccount=monitoring:prometheus"
    control_plane.kubectl("-n", node.manifests.namespace, *binding.split())
    control_plane.admit(pod, "prometheus")
    pod.start("prometheus", f"--config.file={DEPLOY}/monitoring/prometheus.yaml")

    def call(path, **query):
        return json.loads(page(f"http://{pod.ip}:9090/api/v1/{path}?{urlencode(query)}"))["data"]

    return call


def terminate(process):
    """Signals the container's first process, as the kubelet does."""
    os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), signal.SIGTERM)


def test_a_fleet_serves_is_scraped_and_drains(node_with, control_plane):
    node = node_with()
    control_plane.kubectl("apply", "-f-", stdin=rendered())
    prefill = node.pod("prefill")
    decode = node.pod("decode")
    router = node.pod("router")
    control_plane.admit(router, router.spec["serviceAccountName"])
    processes = {prefill: start_server(prefill), decode: start_server(decode), router: start(router)}
    prometheus = start_prometheus(node, control_plane)

    # The router lives while it has no servers, and is ready once it has found them.
    wait_for_probe(router, processes[router], "livenessProbe")
    with pytest.raises(OSError, match="503"):
        page(url_of(router) + router.container["readinessProbe"]["httpGet"]["path"])
    for server in prefill, decode:
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            wait_for_probe(server, processes[server], probe)
        assert f"The transceiver is at {server.ip}:7400" in server.log.read_text()
        control_plane.announce(server)
    wait_for_probe(router, processes[router], "readinessProbe")

    def value_of(query):
        return sum(float(sample["value"][1]) for sample in prometheus("query", query=query)["result"])

    answer = answer_of(router)
    assert answer["choices"][0]["text"] == answer_of(decode, cache_salt="alone")["choices"][0]["text"]
    loaded = f'vllm:prompt_tokens_by_source_total{{instance="{decode.name}", source="external_kv_transfer"}}'
    wait_for(lambda: value_of(loaded) == answer["usage"]["prompt_tokens"], "Prometheus to see the load", 60)

    queries = [expanded(target["expr"]) for target in TARGETS if "vllm:" in target["expr"]]
    wait_for(lambda: all(prometheus("query", query=query)["result"] for query in queries), "every panel's data", 60)
    rules = [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]
    assert [rule["state"] for rule in rules] == ["inactive"] * len(ALERTS)

    # A server that is deleted gets no new request. It finishes the one that it has, and so does a router.
    with complete(router, stream=True, max_tokens=400, ignore_eos=True) as stream:
        stream.readline()
        control_plane.kubectl("-n", decode.namespace, "delete", "pod", decode.name, "--wait=false")
        sleep = decode.container["lifecycle"]["preStop"]["sleep"]["seconds"]
        wait_for(lambda: decode.ip not in page(url_of(router) + "/workers"), "the router to drop the pod", sleep)
        assert prefill.ip in page(url_of(router) + "/workers")
        terminate(processes[decode])
        terminate(processes[router])
        assert '"finish_reason":"length"' in stream.read().decode()
    assert "draining in-flight requests count=1" in decode.log.read_text()
    terminate(processes[prefill])
    assert [process.wait(60) for process in processes.values()] == [0, 0, 0]
