"""What the pages and the API show of a node."""

import json
import time
import unicodedata
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from sqlalchemy import ColumnElement, func, select

from dicomnode.node import overview, tables
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.loops import Loops
from dicomnode.node.monitoring import Monitor
from dicomnode.node.tables import STORED, Delivery, Event, Instance, Patient
from dicomnode.node.web.scans import Scans
from dicomnode.node.web.schemas import Breathing, Case, CaseDetail, Cases, Destination, Health, Scan
from dicomnode.node.web.slices import Slicer

FILES = ("report.html", "report.pdf", "summary.json", "dvh.csv")
NEEDS_SOMEONE = ("held", "failed", "refused", "unapproved")
OF_OBJECTS = ("received", "sent", "warned", "declined", "refused")  # audit events
RECENT_SECONDS = 7 * 24 * 3600


class Board:
    def __init__(self, config: Config, catalog: Catalog, loops: Loops) -> None:
        self.config, self.catalog, self.slicer = config, catalog, Slicer()
        self._monitor = Monitor(config, catalog, loops)
        self._scans = lru_cache(4)(lambda patient, case, changes: Scans.of(config, catalog, patient, case))

    def cases(self, search: str = "", state: str = "", offset: int = 0, limit: int | None = None) -> Cases:
        """Every word of the search must be found. What needs someone comes first, then the latest arrival."""
        if state not in ("", "alert", *overview.STATES):
            raise HTTPException(422, f"state is alert, or one of {', '.join(overview.STATES)}.")
        words = _plain(search).split()
        found = [case for case in self._cases() if all(word in _searched(case) for word in words)]
        states = Counter(label for case in found for label in (case.state, *["alert"] * _has_alert(case)))
        chosen = [c for c in reversed(found) if state in ("", c.state) or (state == "alert" and _has_alert(c))]
        chosen.sort(key=lambda case: (not (case.state in NEEDS_SOMEONE or _is_pressing(case)), case.state == "skipped"))
        return Cases(total=len(chosen), states=states, cases=chosen[offset:][:limit])

    def case(self, case_id: str) -> Case:
        if not (found := self._cases(tables.Case.id == case_id)):
            raise HTTPException(404, "There is no such case. Its objects may have been left out, or deleted.")
        return found[0]

    def others_of(self, case: Case) -> list[Case]:
        return [each for each in self._cases(Patient.id == case.patient_id) if each.id != case.id and case.patient_id]

    def _cases(self, *only: ColumnElement[bool]) -> list[Case]:
        # Whole, since PostgreSQL cannot look into JSON that holds a NUL.
        theirs = select(Instance.header).where(Instance.patient_id == Patient.id)
        with self.catalog.transaction() as session:
            rows = overview.cases(session, self.catalog, *only)
            patients = select(Patient.id, Patient.last_arrival, theirs.limit(1).scalar_subquery())
            patients = patients.where(Patient.id.in_({row["patient_id"] for row in rows})) if only else patients
            # Objects without an ID may be several people's, so none of their names stands for all.
            known = {
                key: (_when(at), one["patient"] if key and one else "") for key, at, one in session.execute(patients)
            }
        about = (known.get(row["patient_id"], ("", "")) for row in rows)
        return [
            Case(**row, last_arrival=arrival, patient=_name(name))
            for row, (arrival, name) in zip(rows, about, strict=True)
        ]

    def result_of(self, case: Case) -> Path | None:
        return self.catalog.result_of(case.latest_result.id) if case.latest_result else None

    def summary_of(self, case: Case) -> dict[str, Any]:
        """Of the latest result. An open page asks every few seconds, so it is parsed once."""
        with suppress(FileNotFoundError):
            if result := self.result_of(case):
                return _parsed(file := result / "summary.json", file.stat().st_mtime_ns)
        return {}

    def registrations_of(self, case: Case) -> dict[str, Path]:
        """Our deformable REG of each CBCT, by its series."""
        result, cbcts = self.result_of(case), self.summary_of(case).get("cbcts", ())
        files = {path.stem: path for path in result.glob("dicom/REG_*/*.dcm")} if result else {}
        return {c["series"]: files[uid] for c in cbcts if "series" in c and (uid := c["registration_uid"]) in files}

    def scans_of(self, case: Case) -> Scans:
        with self.catalog.transaction() as session:
            changes = session.scalar(select(Patient.changes).filter_by(id=case.patient_id))
        return self._scans(case.patient_id, case.id, changes)

    def detail(self, case_id: str) -> CaseDetail:
        case = self.case(case_id)
        result = self.result_of(case)
        with self.catalog.transaction() as session:
            row = session.get(tables.Case, case_id)
            job = session.get(tables.Job, row.job_id) if row and row.job_id else None
            amplitude = session.get(tables.Amplitude, case.patient_id) or tables.Amplitude()
            trace = session.get(tables.Trace, case.patient_id)
            told = select(Event).filter_by(patient_id=case.patient_id).where(Event.action.not_in(OF_OBJECTS))
            events = session.scalars(told.order_by(Event.id.desc()).limit(30)).all()
        if not case.patient_id:  # the others may be anyone's
            events = [e for e in events if (e.details.get("case") or e.details.get("job") or "").startswith(case.id)]
        return CaseDetail(
            **dict(case) | self._images(case),
            breathing=Breathing(
                diaphragm_mm=amplitude.diaphragm_mm,
                surface_mm=amplitude.surface_mm,
                trace=trace.cycle["facts"] if trace else None,
            ),
            given=row.overrides if row else {},
            destinations=[
                to.ae_title for to in self.config.destinations_among(job.request["destinations"] if job else ())
            ],
            files=[name for name in FILES if result and (result / name).exists()],
            history=[{"time": _when(e.at), "action": e.action, "party": e.party} | e.details for e in events],
        )

    def _images(self, case: Case) -> dict[str, Any]:
        if case.state == "failed" and not case.pipeline:  # the review could not link them either
            return {"planning_ct": None, "scans": [], "left_out": {}}
        scans, registered = self.scans_of(case), self.registrations_of(case)
        listed = [
            Scan(
                series=series.uid,
                name=series.name,
                date=str(series.day) if series.day else None,
                slices=len(series.images),
                excluded=series.uid in scans.excluded,
                placed_by=scans.placements[series.uid][1],
                registered=series.uid in registered,
            )
            for series in scans.others
        ]
        left_out = {uid: name for uid, name in scans.excluded.items() if all(uid != scan.series for scan in listed)}
        own = {"patient": _name(scans.ct.first.patient)} if scans.ct else {}
        return own | {"planning_ct": scans.ct and scans.ct.name, "scans": listed, "left_out": left_out}

    def problems(self) -> list[str]:
        return self._monitor.health().problems

    def health(self) -> Health:
        health = self._monitor.health()
        with self.catalog.transaction() as session:
            counted = select(Delivery.destination, func.count()).filter_by(state="refused")
            refused = dict(session.execute(counted.group_by(Delivery.destination)).all())
            recent = Event.at > time.time() - RECENT_SECONDS, Event.action.in_(STORED)
            last = dict(
                session.execute(select(Event.party, func.max(Event.at)).where(*recent).group_by(Event.party)).all()
            )
        destinations = [
            Destination(
                ae_title=to.ae_title,
                address=to.where,
                kinds=[kind.upper() for kind in to.kinds],
                pending=health.pending[to.ae_title],
                refused=refused.get(to.ae_title, 0),
                problem=health.unreachable.get(to.ae_title),
                last_stored=_when(at) if (at := last.get(f"{to.ae_title}@{to.where}")) else None,
            )
            for to in self.config.destinations
        ]
        return Health.model_validate(
            {
                "status": health.status,
                "problems": health.problems,
                "free_gb": health.free_gb,
                "destinations": destinations,
            }
        )


@lru_cache(4)
def _parsed(file: Path, modified_ns: int) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def _has_alert(case: Case) -> bool:
    return bool(case.latest_result and case.latest_result.alert and case.latest_result.alert.raised)


def _is_pressing(case: Case) -> bool:
    """The alert of a course that ended long ago must not bury today's."""
    return _has_alert(case) and datetime.fromisoformat(case.last_arrival).timestamp() > time.time() - 2 * RECENT_SECONDS


def _name(patient: str) -> str:
    return patient.replace("^", " ").strip()


def _searched(case: Case) -> str:
    return _plain(" ".join([case.id, case.patient_id, case.patient, case.pipeline, case.subject, case.state]))


def _plain(text: str) -> str:
    """Without case and accents."""
    letters = unicodedata.normalize("NFKD", text.casefold().replace("^", " ").replace(",", " "))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
