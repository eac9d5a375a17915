"""The PromQL of the dashboard and of the alerts, and what a query names that no exporter has."""

import json
from collections import defaultdict

from manifests import DEPLOY

# isort: split
import promql_parser as promql
import yaml
from prometheus_client.parser import text_string_to_metric_families

ALERTS_FILE = DEPLOY / "monitoring/alerts.yaml"
ALERTS = [rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def expanded(query):
    """As Grafana sends it, with all servers chosen."""
    return query.replace("$__rate_interval", "1m").replace("$instance", ".*")


def labels_by_series(*pages):
    found = defaultdict(set)
    for page in pages:
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                # Prometheus itself adds these two.
                found[sample.name] |= {*sample.labels, "instance", "job"}
    return dict(found)


def labels_of(query, series):
    """The labels of the query's result. Raises `LookupError` where it names a series or a label that is not there."""
    return _labels_of(promql.parse(query), series)


def _labels_of(node, series):
    match node:
        case promql.NumberLiteral():
            return set()
        case promql.VectorSelector():
            _check([matcher.name for matcher in node.matchers.matchers], series[node.name])
            return series[node.name]
        case promql.MatrixSelector():
            return _labels_of(node.vector_selector, series)
        case promql.ParenExpr():
            return _labels_of(node.expr, series)
        case promql.Call():
            return set().union(*(_labels_of(argument, series) for argument in node.args))
        case promql.AggregateExpr():
            assert not node.modifier or node.modifier.type == promql.AggModifierType.By
            kept = node.modifier.labels if node.modifier else []
            _check(kept, _labels_of(node.expr, series))
            return set(kept)
        case promql.BinaryExpr():
            left = _labels_of(node.lhs, series)
            right = _labels_of(node.rhs, series)
            if node.modifier and node.modifier.matching:
                _check(node.modifier.matching.labels, left | right)
            return left or right
    raise NotImplementedError(node)


def _check(named, present):
    if missing := set(named) - present:
        raise LookupError(f"there is no label {missing}, only {present}")
