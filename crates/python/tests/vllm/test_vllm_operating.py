"""What an operator meets: options, the start, releases, metrics and logs."""

import logging
import re
import subprocess
import sys

import pytest
from engines import DONE, MODULE, hand_over, prompt, run

# isort: split
from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from ranks import on_ranks
from vllm.config import DeviceConfig, KVTransferConfig, VllmConfig

from disagg._plugins.groups import NestedGroup
from disagg.vllm.connector import DisaggConnector

SECRET = {"secrets": ["a secret that is long enough for a cluster"]}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"lease": 5}, "lease"),
        ({"lease_ms": 0}, "cannot be 0"),
        ({"bind": "192.0.2.1"}, "needs a cluster secret"),
        ({"secrets_file": "/no/such/file", "bind": "127.0.0.1"}, "/no/such/file"),
        ({"bidirectional_kv_xfer": "no"}, "true or false"),
        ({"kv_lease_duration": "long"}, "must be a number"),
    ],
    ids=str,
)
def test_bad_settings_fail_as_vllm_reads_its_flags(model, keys, named):
    transfer = KVTransferConfig(
        kv_connector="DisaggConnector", kv_role="kv_both", kv_connector_extra_config=keys, **MODULE
    )
    with pytest.raises(ValueError, match=named):
        VllmConfig(model_config=model, device_config=DeviceConfig("cpu"), kv_transfer_config=transfer)


@pytest.mark.parametrize(
    ("keys", "host"), [({}, "127.0.0.1"), (SECRET, "127.0.0.2"), (SECRET | {"bind": "127.0.0.3"}, "127.0.0.3")]
)
def test_with_a_secret_the_address_is_the_one_that_vllm_gives_its_peers(start, log, monkeypatch, keys, host):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2")
    log.set_level(logging.INFO, "vllm.disagg")
    engine = start("kv_both", tp=2, transports=["local", "tcp"], **keys)
    assert engine.endpoint.startswith(f"{host}:")
    line = f"is at {engine.endpoint}, with the transports local, tcp,"
    assert len({record for record in log.records if line in record.message}) == 1
    assert "Only servers on this host" in log.text


def test_nixls_keys_are_taken(start, log):
    log.set_level(logging.INFO, "vllm.disagg")
    keys = {"backends": ["UCX"], "num_threads": 8, "kv_lease_duration": 0.1}
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_connector_extra_config": keys} | MODULE
    context = start(None, transfer=transfer)
    assert "do nothing here: backends, num_threads" in log.text
    context.prefill(prompt(40))
    run(context.is_idle, context)
    assert "within 100ms" in log.text


@pytest.mark.parametrize("release", ["0.30.0", "0.34.1", "0.37.0"])
def test_another_release_is_refused_before_any_of_its_modules_is_imported(tmp_path, release):
    (tmp_path / "vllm.py").write_text(f"__version__ = {release!r}")
    ran = subprocess.run(
        [sys.executable, "-c", "import disagg.vllm.connector"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.stderr.endswith(f"does not support vLLM {release}; install one of 0.31, 0.35, 0.36\n")


def test_the_series_and_the_log_line_say_what_moved_and_what_fell_back(start, log):
    # vLLM's tensors on the host cannot be shared, so `local` stages them.
    context, generation = start("kv_producer", tp=2), start("kv_consumer", tp=3)
    assert hand_over(context, generation, prompt(32)).status == DONE
    size = 32 * 4 * 6 * 16 * 4
    assert generation.stats.reduce() | {"mean load ms": 0} == {
        "receive MiB (staged)": round(size / 2**20, 2),
        "loads": 1,
        "mean load ms": 0,
        "failed loads": 0,
        "failed offers": 0,
        "expired leases": 0,
        "fallbacks": 4,
        "first tokens": 1,
        "held blocks": 0,
    }
    before = set(REGISTRY._collector_to_names)
    try:
        types = {kind: kind for kind in (Counter, Gauge, Histogram)}
        series = DisaggConnector.build_prom_metrics(context.config, types, ["engine"], {0: ["0"], 1: ["1"]})
        series.observe(context.stats.data, 0)
        series.observe(generation.stats.data, 1)
        for name, labels, value in [
            ("bytes_total", {"engine": "0", "direction": "send", "path": "staged"}, size),
            ("bytes_total", {"engine": "1", "direction": "receive", "path": "staged"}, size),
            ("load_seconds_count", {"engine": "1"}, 1),
            ("first_tokens_total", {"engine": "1"}, 1),
            ("failed_loads_total", {"engine": "0"}, 0),
            ("held_blocks", {"engine": "0"}, 0),
        ]:
            assert REGISTRY.get_sample_value(f"vllm:disagg_{name}", labels) == value
    finally:
        for collector in set(REGISTRY._collector_to_names) - before:
            REGISTRY.unregister(collector)
    # The library's own warning of it goes through `logging` too.
    run(lambda: any(record.levelname == "WARNING" and re.match("disagg_", record.message) for record in log.records))


def test_a_nested_group_gathers_in_the_order_of_its_ranks():
    def gather(pair):
        group = NestedGroup(*pair)
        return group.rank, group.all_gather(bytes([group.rank]) * group.rank, 30)

    stages = [on_ranks(3, lambda group: group) for _ in range(2)]
    places = [on_ranks(2, lambda group: group) for _ in range(3)]
    pairs = [(stages[stage][place], places[place][stage]) for stage in range(2) for place in range(3)]
    everyones = [bytes([rank]) * rank for rank in range(6)]
    assert on_ranks(6, lambda group: gather(pairs[group.rank])) == [(rank, everyones) for rank in range(6)]
