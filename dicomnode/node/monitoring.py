"""/health and /metrics over HTTP. They need no login, and tell nothing of any patient."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy.exc import SQLAlchemyError

from dicomnode import __version__
from dicomnode.node import tls
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.health import Health, examine, on_certificate
from dicomnode.node.http import listen, serving
from dicomnode.node.logs import cause_of
from dicomnode.node.loops import Loops
from dicomnode.node.overview import STATES


class Monitor(Collector):
    def __init__(self, config: Config, catalog: Catalog, loops: Loops) -> None:
        self._config, self._catalog, self._loops = config, catalog, loops
        self._certificate_ends = tls.expiry(config.tls) if config.tls else None  # of the one that is in use

    def health(self) -> Health:
        try:
            health = examine(self._config, self._catalog)
        except (SQLAlchemyError, OSError) as error:
            health = Health(failing=[f"The catalog or the data folder cannot be read: {cause_of(error)}."])
        health.failing += [
            f"An error stops the node from {task}: {why}." for task, why in self._loops.faults.copy().items()
        ]
        if self._certificate_ends:
            on_certificate(health, self._certificate_ends)
        return health

    def collect(self) -> Iterator[Metric]:
        yield from REGISTRY.collect()
        health, titles = self.health(), [to.ae_title for to in self._config.destinations]
        yield _gauge("info", "The version.", "version", {__version__: 1})
        statuses = {status: status == health.status for status in ("ok", "degraded", "failing")}
        yield _gauge("health", "1 for the status that /health gives.", "status", statuses)
        if self._certificate_ends:
            ends = self._certificate_ends.timestamp()
            yield GaugeMetricFamily("dicomnode_certificate_expiry_timestamp_seconds", "The end of its validity.", ends)
        if health.free_gb is None:  # unknown is not zero
            return
        yield _gauge("cases", "Cases in each state.", "state", {state: health.states[state] for state in STATES})
        yield _gauge(
            "objects_pending", "Objects still to send.", "destination", {to: health.pending[to] for to in titles}
        )
        failing = {to: to in health.unreachable for to in titles}
        yield _gauge("destination_failing", "1 while objects wait after a try that failed.", "destination", failing)
        workers = sum(bool(process.device) for process in health.processes)
        yield GaugeMetricFamily("dicomnode_workers", "Processes that compute, the node included.", workers)
        yield GaugeMetricFamily("dicomnode_disk_free_bytes", "On the data folder's disk.", health.free_gb * 1e9)


def _gauge(name: str, meaning: str, label: str, values: dict[str, int] | dict[str, bool]) -> Metric:
    gauge = GaugeMetricFamily(f"dicomnode_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


@contextmanager
def monitored(config: Config, catalog: Catalog, loops: Loops) -> Iterator[None]:
    assert config.monitoring
    app, monitor = FastAPI(openapi_url=None), Monitor(config, catalog, loops)

    @app.get("/health")
    def health() -> Response:
        found = monitor.health()
        body = {"status": found.status, "version": __version__, "problems": found.problems}
        return JSONResponse(body, 503 if found.failing else 200)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(monitor), media_type=CONTENT_TYPE_LATEST)

    with serving(app, listen(config.monitoring.host, config.monitoring.port, "monitoring.port"), limit_concurrency=32):
        yield
