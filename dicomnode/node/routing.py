"""Which route a case takes."""

import fnmatch
from collections.abc import Iterator, Sequence

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.phases import breathing_scans
from dicomnode.dicom.planning import doses_by_plan
from dicomnode.dicom.values import text
from dicomnode.node.config import Config
from dicomnode.node.sections import Route
from dicomnode.node.tables import Instance
from dicomnode.pipelines.breathing_cases import series_with
from dicomnode.pipelines.cases import Candidate


def route_for(config: Config, candidate: Candidate, collection: Collection, rows: Sequence[Instance]) -> Route | None:
    """The latest export to an AE title that a route names picks the job. Without one, the trigger's first arrival."""
    routes, trigger = [route for route in config.routes if route.pipeline == candidate.pipeline], candidate.trigger
    named = {route.called_ae_title for route in routes} - {config.ae_title}
    picking = {trigger.uid, *_exported_with(candidate, collection)}
    exports = sorted((export for row in rows if row.uid in picking for export in row.arrivals), reverse=True)
    picks = [(calling, called) for _, calling, called in exports if called in named]
    for pick in picks:
        if (route := _first(routes, *pick, trigger)) and route.called_ae_title:
            return route
    return _first(routes, trigger.calling_ae, trigger.called_ae, trigger)


def _exported_with(candidate: Candidate, collection: Collection) -> Iterator[str]:
    """What a planning system's user sends to start it: the CT may be fetched, and the CBCTs come from the linac."""
    if candidate.pipeline == "accumulate":
        yield candidate.anchor
        yield from (dose.uid for dose in doses_by_plan(collection).get(candidate.anchor, ()))
    else:
        scans = [scan for scan in breathing_scans(collection) if scan.key == candidate.anchor]
        own = series_with(collection, scans[0]) if scans else [collection.series.get(candidate.anchor)]
        yield from (h.uid for h in collection.structure_sets() if set(own) & set(collection.all_series_of(h)))


def _first(routes: Sequence[Route], calling: str, called: str, trigger: Header) -> Route | None:
    def matches(route: Route) -> bool:
        titles = (route.called_ae_title, called), (route.calling_ae_title, calling)
        return all(wanted in (None, title) for wanted, title in titles) and all(
            fnmatch.fnmatchcase(text(parse(trigger.path, pixels=False), keyword).casefold(), pattern.casefold())
            for keyword, pattern in route.tags.items()
        )

    return next(filter(matches, routes), None)
