"""The real output of the three exporters, each after enough has happened that every series is there."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.error import URLError
from urllib.request import urlopen

from manifests import output_of
from processes import free_port, wait_for

SGLANG = """
from pair import *
from prometheus_client import CollectorRegistry, generate_latest, multiprocess
from disagg.sglang._metrics import Series

prefill, decode = Rank(), Rank()
params = prefill.new_params()
offer = prefill.transceiver.send(params, prefill.prefill(8))
offer.send(disagg.KvSlice())
offer.finish()
load = decode.transceiver.receive(params, decode.cache.allocate(8))
load.wait(PATIENCE)
Series({"one_of_sglangs_own": ""}, decode.transceiver).count(load.status(), None)
print(generate_latest(multiprocess.MultiProcessCollector(CollectorRegistry())).decode())
"""


def page(url):
    with urlopen(url, timeout=60) as answer:
        return answer.read().decode()


def of_vllm(folder):
    """vLLM's own logger, with what a real scheduler has counted of one transfer."""
    from engines import Engine, hand_over, model_config, prompt
    from prometheus_client import generate_latest
    from vllm.v1.metrics.loggers import PrometheusStatLogger
    from vllm.v1.metrics.stats import SchedulerStats

    model = model_config(folder)
    prefill = Engine(model, "kv_producer")
    decode = Engine(model, "kv_consumer")
    hand_over(prefill, decode, prompt(32))
    logger = PrometheusStatLogger(decode.config)
    for engine in prefill, decode:
        logger.record(SchedulerStats(kv_connector_stats=engine.stats.data), None)
        engine.shutdown()
    return generate_latest().decode()


def of_sglang(folder):
    """The plug-in's own series. SGLang reads them from files, which a process must be told of as it starts."""
    return output_of("env", f"PROMETHEUS_MULTIPROC_DIR={folder}", sys.executable, "-c", SGLANG)


def of_library():
    """Two pages, since one link cannot both fall back from `local` and be a `tcp` link that breaks."""
    with _example() as (url, port):
        # `local` does not link two users.
        other_user = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        output_of(*other_user, os.environ["DISAGG_BIN"], "doctor", "--peer", f"127.0.0.1:{port}")
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"this is not the protocol\n" * 10)
            refused = _page_with(url, "disagg_refused_connections_total")
    with _example(DISAGG_TRANSPORTS="tcp") as (url, port):
        _reset_data_connection(port)
        return refused, _page_with(url, "disagg_broken_links_total")


@contextmanager
def _example(**variables):
    """Gives the URL of its metrics, and the port of its prefill rank."""
    address = f"127.0.0.1:{free_port()}"
    command = [os.environ["DISAGG_TEST_EXAMPLE"], address]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as example:
        try:
            url = f"http://{address}/metrics"
            metrics = _page_with(url, "disagg_bytes_total")
            yield url, re.search(r'disagg_bytes_total{rank="[^:]+:(\d+)".*direction="send"', metrics)[1]
        finally:
            example.kill()


def _reset_data_connection(port):
    """Of the connections to the rank at that port, it is the one that has brought the most bytes."""
    listed = output_of("ss", "--tcp", "--info", "--numeric", "--oneline", f"dport = :{port}")
    connections = re.findall(r"127.0.0.1:(\d+) .*bytes_received:(\d+)", listed)
    own_port, _ = max(connections, key=lambda connection: int(connection[1]))
    output_of("ss", "--tcp", "--kill", f"sport = :{own_port} and dport = :{port}")


def _page_with(url, series):
    def is_there():
        with suppress(URLError):
            return series in page(url)

    wait_for(is_there, series, 30)
    return page(url)
