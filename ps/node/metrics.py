"""Turns the figures of a status into Prometheus's text format."""

from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

Data = dict[str, Any]
Sample = tuple[dict[str, str], Data]  # A sample is a set of labels and the data that they describe.

_QUANTILES = {"p50": "0.5", "p90": "0.9", "p99": "0.99"}


class _Listed(Collector):
    """Presents metrics that are already made to prometheus_client."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def render(metrics: Iterable[Metric]) -> bytes:
    return generate_latest(_Listed(metrics))


def families(table: dict[str, tuple[str, str, str]], samples: list[Sample]) -> Iterator[Metric]:
    """`table` maps a key of the samples' data to its metric's name, type and help text."""
    for key, (name, kind, text) in table.items():
        family = Metric(f"shardwell_{name}", text, kind)
        for labels, data in samples:
            if data.get(key) is not None:
                suffix = "_total" if kind == "counter" else ""
                family.add_sample(family.name + suffix, labels, float(data[key]))
        yield family


def summary(name: str, key: str, text: str, samples: list[Sample]) -> Metric:
    """Returns the quantiles that the samples' data have under `key`."""
    family = Metric(f"shardwell_{name}", text, "summary")
    for labels, data in samples:
        if latency := data.get(key):
            for part, quantile in _QUANTILES.items():
                known = latency["count"] and latency[part] is not None
                value = latency[part] if known else float("nan")
                family.add_sample(family.name, labels | {"quantile": quantile}, value)
            for part in ("sum", "count"):
                family.add_sample(f"{family.name}_{part}", labels, latency[part])
    return family
