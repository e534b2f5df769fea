"""Once a patient has been quiet: which cases they have, and whether each runs or is held."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.header import Header
from dicomnode.errors import Refusal, Waiting
from dicomnode.motion.cycle import Cycle
from dicomnode.node import audit, fetcher, outbox
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.presence import NODE
from dicomnode.node.routing import route_for
from dicomnode.node.sections import Route
from dicomnode.node.tables import Amplitude, Case, Instance, Job, Notice, Patient, Trace, Transfer
from dicomnode.pipelines.cases import AccumulationCase, Candidate, candidates
from dicomnode.pipelines.course_breathing import possible_keys
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.fractions import unregistered
from dicomnode.pipelines.protocol import read_goals
from dicomnode.pipelines.result import used
from dicomnode.pipelines.settings import AMPLITUDES, FROM_ROUTE, Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    case_id: str
    pipeline: str
    subject: str
    state: str
    reason: str = ""
    waiver: str = ""
    review_at: float | None = None
    job_id: str | None = None
    request: dict[str, Any] = field(default_factory=dict)


def review_due(config: Config, catalog: Catalog) -> None:
    now = time.time()
    due = select(Patient).where(Patient.review_at <= now, Patient.last_arrival <= now - config.quiet_seconds)
    with catalog.transaction() as session:
        patients = session.scalars(due).all()
    for patient in patients:
        review = _Review(config, catalog, patient)
        try:
            verdicts = list(review.verdicts())
        except Exception as error:  # one patient's objects must not stop the others'
            log.error("A review failed with %s; `status` has the details", type(error).__name__)
            reason = f"The node could not examine this patient's objects: {error!r}. Please report it."
            verdicts = [Verdict(_short_id(review.salt, "review"), "", "All objects", "failed", reason)]
            verdicts += [
                Verdict(c.id, c.pipeline, c.subject, "held", reason) for c in review.cases.values() if c.pipeline
            ]
        review.record(verdicts)


class _Review:
    def __init__(self, config: Config, catalog: Catalog, patient: Patient) -> None:
        self.config, self.catalog, self.patient = config, catalog, patient
        with catalog.transaction() as session:
            theirs = session.scalars(select(Instance).filter_by(patient_id=patient.id)).all()
            self.unfinished = session.scalars(select(Transfer.series).filter_by(patient_id=patient.id)).all()
            self.amplitude = session.get(Amplitude, patient.id) or Amplitude(revision=0)
            self.trace = session.scalar(select(Trace.cycle).filter_by(patient_id=patient.id))
            self.cases = {case.id: case for case in session.scalars(select(Case).filter_by(patient_id=patient.id))}
        # Case IDs are logged, and a hash of the patient ID alone could be undone by counting.
        self.salt = patient.id, min(((row.id, row.digest) for row in theirs), default=None)
        self.instances = as_they_came([row for row in theirs if not row.excluded])
        left_out = (row for row in theirs if row.excluded and not row.header["damage"])
        self.excluded = {row.series if Header(**row.header).kind == "CT" else row.uid for row in left_out}
        self.excluded_uids = {row.uid for row in theirs if row.excluded and not row.header["damage"]}
        self.received = {row.uid: row.received_at for row in reversed(self.instances)}

    def verdicts(self) -> Iterator[Verdict]:
        headers = [row.header_in(self.catalog.folder) for row in self.instances]
        collection = Collection(headers, self.config.cbct_sources, self.unfinished)
        found = candidates(collection)
        for candidate in found:
            yield self._judge(candidate, collection)
        for header in {header.uid: header for header in collection.damaged}.values():
            remedy = header.remedy or "Resend it."
            reason = f"It cannot be read: {header.damage}. {remedy} `release --exclude {header.uid}` leaves it out."
            yield Verdict(_short_id(self.patient.id, header.uid), "", header.name, "held", reason)
        if collection.by_uid and not found:
            kinds = ", ".join(sorted({header.kind_name for header in collection.by_uid.values()}))
            reason = "Nothing here starts a job. That takes a CT, or a planning set with a CBCT."
            yield Verdict(_short_id(self.salt), "", kinds, "waiting", reason)

    def _judge(self, candidate: Candidate, collection: Collection) -> Verdict:
        case_id = case_id_of(self.patient.id, candidate)
        about = case_id, candidate.pipeline, candidate.subject
        route = route_for(self.config, candidate, collection, self.instances)
        if route is None:
            return Verdict(*about, "skipped", "No route of the configuration matches it.")
        try:
            settings = self._settings(route, self.cases.get(case_id), collection, candidate.anchor)
            case = candidate.link(collection, settings)
            goals = [asdict(goal) for goal in read_goals(route.goals)] if route.goals else None
        except Refusal as refusal:
            undo = f" Left out, until `release --include`: {', '.join(sorted(self.excluded))}." if self.excluded else ""
            return Verdict(*about, refusal.state, f"{refusal}{undo}", refusal.waiver)
        for image in case.course.images if isinstance(case, AccumulationCase) else ():
            deadline = max(self.received[h.uid] for h in image.series.images) + self.config.reg_wait_seconds
            waiver = f"unmatched:{image.series.uid}"
            if not image.positioned and time.time() < deadline and waiver not in settings.accepted:
                reason = (
                    f"{image.series.name} has no REG. Unless it comes by {time.ctime(deadline)}, a rigid match "
                    "will stand in, which assumes ideal setup. `release` goes on now."
                )
                return Verdict(*about, Waiting.state, reason, waiver, deadline)
        request = {
            "pipeline": candidate.pipeline,
            "anchor": candidate.anchor,
            "instances": [row.id for row in self.instances],
            "cbct_sources": list(self.config.cbct_sources),
            "unfinished": list(self.unfinished),
            "settings": settings.model_dump(mode="json"),
            "destinations": None if route.destinations is None else list(route.destinations),
            "approve": route.approve,
            "inputs": used(case.inputs),
        }
        given = {name: value for name, value in (("goals", goals), ("trace", self.trace)) if value}
        if self.config.database and isinstance(case, AccumulationCase):
            store = FractionStore(self.catalog.folder / "fractions")
            with suppress(Refusal):  # of the model's file, which the job will give as its reason
                keys = possible_keys(case, settings, Cycle.from_json(self.trace) if self.trace else None)
                new = unregistered(case.course, settings, [*keys.values()], store)
                # Each worker would register the 4DCT for itself.
                alone = case.scan is not None and len(new) == len(case.course.images)
                request["spread"] = new if len(new) > 1 and not alone else []
        parameters = settings.of(candidate.pipeline) | given
        amplitude: dict[str, Any] = {"amplitude_is": self._amplitude(route, self.cases.get(case_id))[1]}
        if candidate.pipeline == "synthesize":
            amplitude["revision"] = self.amplitude.revision
        request["amplitude"] = parameters["amplitude"] = amplitude
        job_id = _short_id(case_id, [header.digest for header in case.inputs], parameters)
        return Verdict(*about, "ready", job_id=f"{case_id}-{job_id}", request=request | given)

    def _settings(self, route: Route, case: Case | None, collection: Collection, anchor: str) -> Settings:
        overrides = dict(case.overrides) if case else {}
        # A count of fractions delivered is out of date once another CBCT or a record has come.
        news = [*(series.first for series in collection.cbcts()), *collection.of_kind("RTRECORD")]
        if case and any(self.received[header.uid] > (case.delivered_as_of or 0) for header in news):
            overrides.pop("delivered", None)
        if any(plan.uid == anchor and any(plan.detail["fractions"]) for plan in collection.of_kind("RTPLAN")):
            overrides.setdefault("fractions", None)  # the route's number is for doses without a plan
        values = route.settings.model_dump() | overrides | self._amplitude(route, case)[0]
        if route.pipeline == "accumulate" and values["surface_mm"] is not None and not values["diaphragm_per_surface"]:
            # A patient's surface amplitude must mean the same in their course as in their 4DCT.
            ratios = {other.settings.diaphragm_per_surface for other in self.config.routes} - {None}
            if len(ratios) > 1:
                raise Refusal("The routes differ in diaphragm_per_surface. Give this course's route its own.")
            values["diaphragm_per_surface"] = next(iter(ratios), None)
        values["extras"] = sorted({*route.settings.extras, *self.config.extras_for(route.destinations)})
        # Whoever left a CBCT out need not also accept that its REG and its dose miss it.
        values["accepted"] = [*values["accepted"], *self._bereft(collection)]
        return Settings(**values)

    def _amplitude(self, route: Route, case: Case | None) -> tuple[dict[str, Any], str]:
        """Both measures from the first source that has either, and which source that is."""
        sources = {
            "set for this case": case.overrides if case else {},
            "set for the patient": vars(self.amplitude),
            FROM_ROUTE: route.settings.model_dump(),
        }
        for source, values in sources.items():
            if any(values.get(name) is not None for name in AMPLITUDES):
                return {name: values.get(name) for name in AMPLITUDES}, source
        return {}, ""

    def _bereft(self, collection: Collection) -> Iterator[str]:
        """The waivers for the REGs and doses of a series that a person has left out whole."""
        for header in collection.of_kind("REG"):
            for entry in header.detail["items"]:
                if (listed := set(entry["images"])) & self.excluded_uids and listed.isdisjoint(collection.by_uid):
                    yield f"incomplete:{header.uid}"
                    yield from (
                        f"recalculated:{h.uid}" for h in collection.of_kind("RTDOSE") if h.frame == entry["frame"]
                    )

    def record(self, verdicts: Sequence[Verdict]) -> None:
        timers = [verdict.review_at for verdict in verdicts if verdict.review_at]
        unchanged = update(Patient).filter_by(id=self.patient.id, changes=self.patient.changes)
        with self.catalog.transaction() as session:
            done = unchanged.values(reviewed=self.patient.changes, review_at=min(timers, default=None))
            if session.scalar(done.returning(Patient.changes)) is None:
                return  # more has arrived, and the next review will see it
            for verdict in verdicts:
                self._record(session, verdict)
            for gone in self.cases.keys() - {verdict.case_id for verdict in verdicts}:
                session.delete(session.get_one(Case, gone))
                session.execute(delete(Notice).filter_by(case_id=gone))
                outbox.withdraw(session, gone)
            is_stuck = self.config.sources and any(verdict.state in ("held", "waiting") for verdict in verdicts)
            fetcher.ask(session, self.patient.id, fetcher.wanted_for(session, self.patient.id) if is_stuck else set())

    def _record(self, session: Session, verdict: Verdict) -> None:
        case = session.get(Case, verdict.case_id) or Case(id=verdict.case_id, patient_id=self.patient.id, overrides={})
        if (case.state, case.job_id) != (verdict.state, verdict.job_id):
            fields = {"event": "case", "case": case.id, "state": verdict.state}
            log.info("Case %s (%s) is %s", case.id, verdict.pipeline or "objects", verdict.state, extra=fields)
            audit.record(
                session, verdict.state, NODE, case.patient_id, case=case.id, job=verdict.job_id, reason=verdict.reason
            )
        former_job, former_waiver = case.job_id, case.waiver
        for name in ("pipeline", "subject", "state", "reason", "waiver", "job_id"):
            setattr(case, name, getattr(verdict, name))
        session.add(case)
        if former_job and former_job != verdict.job_id:
            outbox.withdraw(session, case.id)
        if verdict.job_id:
            job = session.get(Job, verdict.job_id) or Job(
                id=verdict.job_id, case_id=case.id, patient_id=case.patient_id, round=0
            )
            released = former_waiver in verdict.request["settings"]["accepted"]
            if job.state == "held" and former_job == job.id and not released:
                case.waiver = former_waiver
            elif job.state in (None, "superseded", "held"):
                # What a job is held for is kept with its case alone, so one that a case returns to must tell it anew.
                job.queue_again()
            elif job.state in ("computed", "published") and (
                former_job != job.id
                or job.request["destinations"] != verdict.request["destinations"]
                or (job.state == "computed" and job.request.get("approve", False) != verdict.request["approve"])
            ):
                outbox.withdraw(session, case.id)
                job.state, job.reason = "computed", ""  # each destination gets what it has not had of it
            job.request = verdict.request
            session.add(job)


def case_id_of(patient_id: str, candidate: Candidate) -> str:
    return _short_id(patient_id, candidate.pipeline, candidate.anchor)


def as_they_came(rows: Sequence[Instance]) -> list[Instance]:
    """In the order of arrival, with resends, since the last of a UID's different contents stands."""
    arrivals = ((at, row.id, row) for row in _without_our_own(rows) for at in {row.received_at, row.resent_at} if at)
    return [row for _, _, row in sorted(arrivals)]


def _without_our_own(rows: Sequence[Instance]) -> list[Instance]:
    """What a PACS routed back is dropped, except a structure set and a CT that another system has built on."""
    planned_on = {uid for row in rows if not row.header["ours"] for uid in row.header["structure_sets"]}
    kept = {row for row in rows if not row.header["ours"] or row.uid in planned_on}
    drawn_on = {uid for row in kept for uid in row.header["detail"].get("series", ())}
    return [row for row in rows if row in kept or row.series in drawn_on]


def _short_id(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
