import json
from contextlib import contextmanager
from dataclasses import asdict, replace

import alembic.command
import alembic.config
import numpy as np
import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from pydicom import uid

from dicomnode.dicom.header import Header, header_of
from dicomnode.errors import Refusal
from dicomnode.node.arrivals import Visit, catalogue
from dicomnode.node.catalog import Catalog
from dicomnode.node.tables import Amplitude, Base, Instance, Patient
from tests import builders
from tests.encodings import enhanced, nested


def test_the_migrations_build_exactly_the_tables_that_the_code_uses(tmp_path):
    with Catalog(tmp_path, create=True).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


@contextmanager
def old_catalog(folder, revision):
    config = alembic.config.Config()
    config.set_main_option("script_location", "dicomnode.node:migrations")
    with sqlalchemy.create_engine(f"sqlite:///{folder}/catalog.sqlite").begin() as connection:
        config.attributes["connection"] = connection
        alembic.command.upgrade(config, revision)
        yield connection


def test_a_catalog_of_format_1_keeps_its_cases_and_takes_an_amplitude(cli, tmp_path):
    with old_catalog(tmp_path, "0001") as connection:
        connection.exec_driver_sql("INSERT INTO patients VALUES ('P', 1.0, 1, 1, NULL)")
        connection.exec_driver_sql(
            "INSERT INTO cases VALUES ('c', 'P', 'synthesize', 'CT', 'held', 'Why', '', '{}', NULL, NULL)"
        )
    before = cli("status", "--data-dir", tmp_path, "--json").json
    assert cli("set-amplitude", "Q", "--surface-mm", 2, "--data-dir", tmp_path).status == 0
    assert cli("status", "--data-dir", tmp_path, "--json").json == before
    assert before["cases"][0]["reason"] == "Why"
    with Catalog(tmp_path).transaction() as session:
        assert session.get_one(Amplitude, "Q").surface_mm == 2


def test_a_result_of_format_4_stays_its_cases_and_is_not_taken_for_one_without_an_alert(cli, tmp_path):
    with old_catalog(tmp_path, "0004") as connection:
        for row in (
            "patients VALUES ('P', 1.0, 1, 1, NULL)",
            "cases VALUES ('c', 'P', 'accumulate', 'Plan', 'ready', '', '', '{}', NULL, 'c-1')",
            "jobs (id, case_id, request, state, reason, round) VALUES ('c-1', 'c', '{}', 'published', '', 1)",
        ):
            connection.exec_driver_sql(f"INSERT INTO {row}")
    (case,) = cli("status", "--data-dir", tmp_path, "--json").json["cases"]
    assert (case["state"], case["latest_result"]) == ("sent", {"id": "c-1", "current": True, "alert": None})


def as_format_2_stored_it(header):
    old = {name: value for name, value in asdict(header).items() if name not in ("remedy", "unusable")}
    old["detail"] = {key: value for key, value in old["detail"].items() if key not in ("groups", "deformed", "lossy")}
    for entry in old["detail"].get("items", ()):
        del entry["of_2d"]
    if header.sop_class in (uid.EnhancedCTImageStorage, uid.RTIonBeamsTreatmentRecordStorage):
        old |= {"detail": {}, "plans": [], "when": ""}
    return old


def test_a_catalog_of_format_2_gets_todays_headers_and_loses_nothing(course, monkeypatch):
    folder = course.folder
    cbct = enhanced(folder / "day_0/cbct", course.add_cbct(matched=False))
    builders.registration(folder / "reg.dcm", course.ct, cbct, np.eye(4))
    builders.ct(folder / "lossy", builders.limb, [0, 3, 6], LossyImageCompression="01")
    builders.plan(folder / "deep.dcm", course.structures, 5, PatientID="other")
    for name, fraction in (("ion.dcm", 1), ("lost.dcm", 2)):
        beams = builders.record(folder / name, course.plan, fraction, builders.MONDAY).TreatmentSessionBeamSequence
        ion = {"SOPClassUID": uid.RTIonBeamsTreatmentRecordStorage, "TreatmentSessionIonBeamSequence": beams}
        builders.edit(folder / name, TreatmentSessionBeamSequence=None, **ion)
    today = {}
    for path in sorted(folder.rglob("*.dcm")):
        name = str(path.relative_to(folder))
        today[name] = replace(header_of(path), path=name, calling_ae="PACS", called_ae="NODE", ours=name == "reg.dcm")
    with old_catalog(folder, "0002") as connection:
        for patient_id in (builders.PATIENT_ID, "other"):
            connection.exec_driver_sql("INSERT INTO patients VALUES (?, 1.0, 1, 1, NULL)", (patient_id,))
        for h in today.values():
            row = h.patient_id, h.uid, h.digest, h.series, json.dumps(as_format_2_stored_it(h))
            connection.exec_driver_sql("INSERT INTO instances VALUES (NULL, ?, ?, ?, ?, ?, 1.0, NULL, 0)", row)
    (folder / "deep.dcm").write_bytes((folder / "deep.dcm").read_bytes() + nested(0x300E1001, 40, False))
    for name in ("ct/001.dcm", "rtplan.dcm"):
        (folder / name).unlink()
    resent = (folder / "lost.dcm").rename(folder / "resent")
    opened = []
    monkeypatch.setattr("dicomnode.dicom.header.header_of", lambda path: opened.append(path) or header_of(path))

    catalog = Catalog(folder, create=True)
    assert sum(path.parent.name == "ct" for path in opened) == 2  # the one that is missing, and one for the rest
    with catalog.transaction() as session:
        stored = {row.header["path"]: Header(**row.header) for row in session.scalars(sqlalchemy.select(Instance))}
        assert session.get_one(Patient, "other").review_at
    assert {name for name in today if stored[name] != today[name]} == {"deep.dcm", "lost.dcm"}
    assert "limit of 32 levels" in stored["deep.dcm"].damage
    assert stored["deep.dcm"].detail["fractions"] == [5]
    assert "file is missing" in stored["lost.dcm"].damage

    with catalog.transaction() as session:
        catalogue(session, header_of(resent), Visit([]))
    with catalog.transaction() as session:
        row = session.scalars(sqlalchemy.select(Instance).filter_by(uid=today["lost.dcm"].uid)).one()
    assert (row.excluded, row.header["damage"], row.header["detail"]) == (False, "", today["lost.dcm"].detail)


def test_a_newer_versions_data_is_refused(tmp_path):
    with Catalog(tmp_path, create=True).engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(Refusal, match="newer dicomnode"):
        Catalog(tmp_path, create=True)


def test_status_of_a_folder_that_no_node_has_used_is_refused(cli, tmp_path):
    assert "No node has used" in cli("status", "--data-dir", tmp_path).refusal
    assert list(tmp_path.iterdir()) == []
