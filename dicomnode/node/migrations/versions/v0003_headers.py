"""Stored format 3: headers know enhanced CTs, deformable REGs, fraction groups, lossy pixels and the limits."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import op
from pydicom.uid import CTImageStorage

from dicomnode.dicom.details import RAW_DATA
from dicomnode.dicom.header import Header, header_of

revision = "0003"
down_revision = "0002"

instances = sa.table("instances", *map(sa.column, ("id", "patient_id", "uid", "series")), sa.column("header", sa.JSON))
patients = sa.table("patients", *map(sa.column, ("id", "last_arrival", "changes", "reviewed", "review_at")))


def upgrade() -> None:
    connection = op.get_bind()
    folder = Path(str(connection.engine.url.database)).parent
    unchanged: dict[tuple[str, str, str], bool] = {}
    last = 0
    while rows := connection.execute(instances.select().where(instances.c.id > last).order_by("id").limit(500)).all():
        last = rows[-1].id
        for row in rows:
            old = Header(**row.header)
            group = old.patient_id, old.series, old.sop_class
            alike = not old.damage and _is_plain(old)
            if alike and unchanged.get(group):
                continue
            new = _read_again(old, folder)
            if alike and new is not old:
                unchanged.setdefault(group, new == old)
            if new != old:
                _store(connection, row, new)


def _is_plain(header: Header) -> bool:
    """A classic slice, or of a class that is only stored. They come by the thousand, and one stands for its series."""
    return header.sop_class == CTImageStorage or not (header.kind or header.sop_class == RAW_DATA)


def _read_again(old: Header, folder: Path) -> Header:
    try:
        new = header_of(folder / old.path)
    except OSError:
        return old if old.damage or _is_plain(old) else _without_its_file(old)
    if new is None:
        return old
    if new.damage:
        return replace(old, damage=new.damage, remedy=new.remedy)
    kept = {name: getattr(old, name) for name in ("path", "digest", "calling_ae", "called_ae")}
    return replace(new, **kept, ours=old.ours or new.ours)


def _without_its_file(old: Header) -> Header:
    """What was never read of it is as if the object did not say."""
    if not old.kind:
        return replace(old, detail={"modality": ""})
    if not old.detail:
        return replace(old, damage="its file is missing from the data folder")
    unknown: dict[str, dict[str, Any]] = {
        "RTPLAN": {"groups": [0] * len(old.detail.get("fractions", ()))},
        "RTDOSE": {"groups": []},
        "REG": {"deformed": [], "items": [{"of_2d": False} | entry for entry in old.detail.get("items", ())]},
    }
    return replace(old, detail=old.detail | unknown.get(old.kind, {}))


def _store(connection: sa.Connection, row: sa.Row[Any], new: Header) -> None:
    now = time.time()
    if not connection.scalar(sa.select(sa.func.count()).select_from(patients).where(patients.c.id == new.patient_id)):
        connection.execute(patients.insert().values(id=new.patient_id, last_arrival=now, changes=0, reviewed=0))
    values = {"header": asdict(new), "patient_id": new.patient_id, "uid": new.uid, "series": new.series}
    connection.execute(instances.update().where(instances.c.id == row.id).values(values))
    # A held or waiting case is looked at again at every start. One that is done is left alone, unless it is in doubt.
    if (new.damage, new.patient_id) != (row.header["damage"], row.patient_id):
        theirs = patients.update().where(patients.c.id.in_((row.patient_id, new.patient_id)))
        connection.execute(theirs.values(changes=patients.c.changes + 1, review_at=now))
