"""The dashboard, the alerts and their page of the manual, against what the exporters really give."""

import json
import re

import exporters
import pytest
from manifests import ROOT, output_of
from queries import ALERTS, ALERTS_FILE, DASHBOARD, TARGETS, expanded, labels_by_series, labels_of

MANUAL = (ROOT / "docs/monitoring.md").read_text()

# In promtool's notation, with a sample each minute. Every alert is looked at after two hours.
STEADY = "0+60x120"
NEVER = "0x120"
LONG_AGO = "0x10 5x109"
A_MOMENT_AGO = "0x117 60x2"
ONCE_LATELY = "0x100 1x19"
NEW_LATELY = "_x100 1x20"
NEW_LONG_AGO = "_x10 1x110"


def keeps_rising(series):
    return [{series: STEADY}], [{series: NEVER}, {series: LONG_AGO}, {series: A_MOMENT_AGO}]


def has_risen(series):
    return [{series: ONCE_LATELY}], [{series: NEVER}, {series: LONG_AGO}]


def has_risen_or_appeared(series):
    return [{series: ONCE_LATELY}, {series: NEW_LATELY}], [{series: LONG_AGO}, {series: NEW_LONG_AGO}]


def unless_labelled(series, other):
    firing, quiet = keeps_rising(series)
    return firing, [*quiet, {other: STEADY}]


def loads(failed, succeeded):
    return {"vllm:disagg_failed_loads_total{}": failed, "vllm:disagg_load_seconds_count{}": succeeded}


def load_times(within_a_second):
    counts = {"1.0": within_a_second, "2.5": "0+100x120", "+Inf": "0+100x120"}
    return {f'vllm:disagg_load_seconds_bucket{{le="{bound}"}}': count for bound, count in counts.items()}


def blocks(held, moved):
    return {"vllm:disagg_held_blocks{}": held, 'vllm:disagg_bytes_total{direction="send",path="staged"}': moved}


# For each alert, the servers on which it must fire, and those on which it must not.
CASES = {
    ("vllm", "DisaggLoadsFailing"): (
        [loads("0+6x120", "0+94x120"), loads(STEADY, NEVER)],
        [loads("0+4x120", "0+96x120"), loads(NEVER, NEVER), loads(A_MOMENT_AGO, STEADY)],
    ),
    ("vllm", "DisaggOffersFailing"): keeps_rising("vllm:disagg_failed_offers_total{}"),
    ("vllm", "DisaggLeasesExpiring"): keeps_rising("vllm:disagg_expired_leases_total{}"),
    ("vllm", "DisaggLinkFellBack"): has_risen("vllm:disagg_fallbacks_total{}"),
    ("vllm", "DisaggLoadsSlow"): ([load_times("0+85x120")], [load_times("0+95x120")]),
    ("vllm", "DisaggBlocksStuck"): (
        [blocks("7x120", LONG_AGO), {"vllm:disagg_held_blocks{}": "7x120"}],
        [blocks("7x120", STEADY), blocks(NEVER, NEVER), blocks(A_MOMENT_AGO, NEVER)],
    ),
    ("sglang", "DisaggTransfersFailing"): keeps_rising("sglang:disagg_failed_transfers_total{}"),
    ("sglang", "DisaggLeasesExpiring"): keeps_rising("sglang:disagg_expired_leases_total{}"),
    ("sglang", "DisaggLinkFellBack"): has_risen("sglang:disagg_fallbacks_total{}"),
    ("library", "DisaggTransfersFailing"): unless_labelled(
        'disagg_failures_total{cause="peer_lost"}', 'disagg_failures_total{cause="cancelled"}'
    ),
    ("library", "DisaggLeasesExpiring"): keeps_rising("disagg_expired_leases_total{}"),
    ("library", "DisaggLinkFellBack"): has_risen_or_appeared('disagg_fallbacks_total{transport="tcp"}'),
    ("library", "DisaggCacheCorrupted"): has_risen_or_appeared('disagg_failures_total{cause="corrupt"}'),
    ("library", "DisaggLinksBreaking"): (
        [{"disagg_broken_links_total{}": "0x110 3x9"}],
        [{"disagg_broken_links_total{}": "0x110 1x9"}, {"disagg_broken_links_total{}": LONG_AGO}],
    ),
    ("library", "DisaggPeersRefused"): unless_labelled(
        'disagg_refused_connections_total{cause="untrusted"}', 'disagg_refused_connections_total{cause="protocol"}'
    ),
    ("library", "DisaggPagesQuarantined"): (
        [{"disagg_quarantined_pages{}": ONCE_LATELY}],
        [{"disagg_quarantined_pages{}": NEVER}, {"disagg_quarantined_pages{}": A_MOMENT_AGO}],
    ),
}


@pytest.fixture(scope="module")
def series(bridge, tmp_path_factory):
    vllm = exporters.of_vllm(tmp_path_factory.mktemp("vllm"))
    sglang = exporters.of_sglang(tmp_path_factory.mktemp("sglang"))
    return labels_by_series(vllm, sglang, *exporters.of_library())


def test_the_dashboard_names_only_series_and_labels_that_exist(series):
    for target in TARGETS:
        labels = labels_of(expanded(target["expr"]), series)
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels, target
    servers = DASHBOARD["templating"]["list"][1]["query"]
    pattern = re.fullmatch(r'label_values\({__name__=~"(.+)"}, instance\)', servers)[1]
    assert len([name for name in series if re.fullmatch(pattern, name)]) == 3


def test_the_alerts_name_only_series_labels_and_causes_that_exist(series):
    kinds = (ROOT / "crates/disagg-core/src/error.rs").read_text()
    for alert in ALERTS:
        labels = labels_of(alert["expr"], series)
        assert set(re.findall(r"\$labels\.(\w+)", json.dumps(alert["annotations"]))) <= labels, alert
        for cause in re.findall(r'cause!?="(\w+)"', alert["expr"]):
            assert f"    {cause.capitalize()},\n" in kinds


@pytest.mark.parametrize(
    "query",
    [
        "rate(vllm:disagg_failed_load_total[5m])",
        'vllm:disagg_bytes_total{transport="tcp"}',
        "sum by (direction) (sglang:disagg_bytes_total)",
        "sum by (peer) (sum by (stage) (disagg_stage_seconds_sum))",
    ],
)
def test_a_wrong_name_is_noticed(series, query):
    with pytest.raises(LookupError):
        labels_of(query, series)


def test_the_manual_and_the_dashboard_have_every_series_and_the_manual_every_alert(series):
    ours = {re.sub(r"_(bucket|sum|count)$", "", name) for name in series if "disagg_" in name}
    ours = {name for name in ours if not name.endswith("_created")}
    assert set(re.findall(r"^\| `(\S*disagg_\w+)` \|", MANUAL, re.MULTILINE)) == ours
    assert [name for name in ours if not any(f"({name}" in target["expr"] for target in TARGETS)] == []
    assert set(re.findall(r"^\| `(Disagg\w+)` \|", MANUAL, re.MULTILINE)) == {alert["alert"] for alert in ALERTS}


def test_the_other_series_of_vllms_that_the_manual_names_exist(series):
    pages = MANUAL + (ROOT / "docs/troubleshooting.md").read_text()
    for name in re.findall(r"`(vllm:\w+)`", pages):
        assert name in series or f"{name}_count" in series


def test_promtool_accepts_the_alerts():
    assert f"SUCCESS: {len(ALERTS)} rules found" in output_of("promtool", "check", "rules", ALERTS_FILE)


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: f"{alert['labels']['exporter']}-{alert['alert']}")
def test_an_alert_fires_for_its_fault_and_is_otherwise_quiet(tmp_path, alert):
    firing, quiet = CASES[alert["labels"]["exporter"], alert["alert"]]
    assert firing and quiet
    inputs = [
        {"series": name.replace("{", f'{{instance="{number}",'), "values": values}
        for number, server in enumerate(firing + quiet)
        for name, values in server.items()
    ]
    check = {
        "expr": f'count by (instance) (ALERTS{{alertname="{alert["alert"]}", alertstate="firing"}})',
        "eval_time": "2h",
        "exp_samples": [{"labels": f'{{instance="{number}"}}', "value": 1} for number in range(len(firing))],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    file = tmp_path / "test.json"
    file.write_text(json.dumps({"rule_files": [str(ALERTS_FILE)], "tests": [test]}))
    output_of("promtool", "test", "rules", file)
