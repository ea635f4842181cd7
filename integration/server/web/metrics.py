"""Server metrics for Prometheus."""

import shutil
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from integration.server.queue.slide_index import ListName
from integration.server.web.service import JobService


class ServerCollector(Collector):
    """Reads the metrics from the ledger and the dispatcher at each scrape."""

    def __init__(self, service: JobService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        ledger, config = self._service.ledger, self._service.config
        job_counts = {"queued": 0, "running": 0} | ledger.queue.count_jobs_by_state()
        finished_counts = self._service.dispatcher.finished_counts.copy()
        slide_counts = {name: ledger.slides.count_slides(name) for name in get_args(ListName)}
        free_bytes = shutil.disk_usage(config.server.state_dir).free
        states = {sweep.name: ledger.get_sweep_state(sweep.name) for sweep in config.sweep}
        is_paused = {name: bool(state.pause_reason) for name, state in states.items()}
        last_run_s = {name: int(state.last_run_s) for name, state in states.items()}

        yield _build_metric("jobs", "Jobs in the ledger's history.", "state", job_counts)
        yield _build_metric("finished_jobs_total", "Jobs finished since start-up.", "state", finished_counts)
        yield _build_metric("slides", "Slides in each list.", "list", slide_counts)
        yield GaugeMetricFamily(
            "slidegrade_workers", "Maximum concurrent jobs.", config.server.max_concurrent_jobs
        )
        yield GaugeMetricFamily("slidegrade_free_bytes", "Free space in state_dir.", free_bytes)
        yield _build_metric("sweep_paused", "1 if the sweep is paused.", "sweep", is_paused)
        yield _build_metric("sweep_last_run_timestamp_seconds", "Start of the last run.", "sweep", last_run_s)


def _build_metric(name: str, description: str, label: str, values: Mapping[str, int]) -> Metric:
    metric_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = metric_type(f"slidegrade_{name}", description, labels=[label])
    for label_value, value in values.items():
        metric.add_metric([label_value], value)
    return metric
