"""Who gets what, and holds that a job raises. The node runs in this process, with a stand-in for the registration."""

import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, StoragePresentationContexts, evt

from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.rtdose import read_dose, write_dose
from dicomnode.dicom.rtplan import write_plan
from dicomnode.dicom.seg import write_probabilities
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.node import compute, daemon
from dicomnode.node.config import Config, Destination, Route
from dicomnode.node.daemon import running
from dicomnode.node.jobs import Jobs
from dicomnode.node.sender import send
from dicomnode.pipelines.dose_objects import extra_objects
from dicomnode.pipelines.staging import save_object
from tests.builders import edit
from tests.servers import LOOPBACK, free_port, storescp

UNCOMPRESSED = [uid.ImplicitVRLittleEndian]


@pytest.fixture
def runs(monkeypatch):
    """The settings of each computation. A CBCT whose description is 'bad' fails its checks."""
    runs = []

    def accumulate(case, settings, store):
        runs.append(settings)
        course = case.course
        for series in (image.series for image in course.images):
            if series.first.label == "bad" and (waiver := f"registration:{series.uid}") not in settings.accepted:
                raise Refusal(f"{series.uid} failed its checks.", waiver)
        key, like, dose = fingerprint(len(runs)), parse(course.ct.first.path), read_dose(course.dose.parts)
        cbct = read_ct(series)
        maps = [(Structure("Limb", series.frame), Volume((cbct.values > -500).float(), cbct.grid))]
        yield write_probabilities(maps, series, key, "PROBABILITY", 5004)
        yield (plan := write_plan(like, course.structure_set, None, 1, key, "ACCUM", 5002, ""))
        yield write_dose(dose, like, plan, key, "ACCUM", 5003)
        if "clinical" in settings.extras:
            yield write_dose(dose, like, course.dose.plan, f"{key} clinical", "CLINICAL", 5019)
        for extra in set(settings.extras) - {"clinical"}:
            for name in ("low", "high") if extra == "bounds" else (extra,):
                yield from extra_objects(name, dose, like, course.structure_set, None, 1, key, "ACCUM", "", ["1.2"])

    def in_this_process(jobs, job_id):
        try:
            compute.compute(jobs._catalog, job_id)
        except Refusal as refusal:
            return 2, compute.outcome_of(refusal)
        return 0, ""

    monkeypatch.setattr(compute, "accumulate", accumulate)
    monkeypatch.setattr(compute, "write_result", lambda objects, to: [save_object(o, to / "dicom") for o in objects])
    monkeypatch.setattr(Jobs, "_compute", in_this_process)
    return runs


@pytest.fixture
def serve(node, runs, monkeypatch):
    monkeypatch.setattr(daemon, "TICK_SECONDS", 0.05)

    def run(*destinations, **route):
        routes = [Route(pipeline="accumulate", **route)]
        options = {"port": node.port, "data_dir": node.data, "quiet_seconds": 0.5}
        return running(Config(**options, destinations=destinations, routes=routes))

    return run


@contextmanager
def pacs(title, seg_syntaxes=UNCOMPRESSED, seg_status=0, **options):
    """Yields a destination and what it has stored."""
    stored = []

    def store(event):
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        status = seg_status if dataset.Modality == "SEG" else 0
        stored.extend([] if status else [dataset])
        return status

    entity = AE(title)
    entity.supported_contexts = StoragePresentationContexts
    entity.remove_supported_context(uid.SegmentationStorage)
    if seg_syntaxes:
        entity.add_supported_context(uid.SegmentationStorage, seg_syntaxes)
    server = entity.start_server((LOOPBACK, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, store)])
    try:
        yield Destination(ae_title=title, host=LOOPBACK, port=server.server_address[1], **options), stored
    finally:
        entity.shutdown()


def names(stored):
    return [f"{dataset.Modality} {dataset.SeriesDescription.split()[0]}" for dataset in stored]


def test_each_destination_gets_only_what_it_asks_for_and_our_seg_routed_back_is_no_work(
    node, serve, runs, course, tmp_path
):
    course.add_cbct()
    with (
        pacs("PLAIN") as (plain, got_plain),
        pacs("BOUNDS", [*UNCOMPRESSED, uid.RLELossless], extras=["bounds"]) as (bounds, got_bounds),
        pacs("TPS", extras=["eqd2", "clinical"], probability_maps=False) as (tps, got_tps),
        serve(plain, bounds, tps, settings={"extras": ["bed"]}),
    ):
        node.send(course.folder)
        assert node.case("accumulate", "sent")["reason"] == ""
        (seg,) = node.data.glob("results/*/dicom/SEG_5004/*.dcm")
        got_plain[-1].save_as(tmp_path / "back.dcm", enforce_file_format=True)
        edit(tmp_path / "back.dcm", Manufacturer="A PACS")
        before, itself = node.status(), Destination(ae_title="DICOMNODE", host=LOOPBACK, port=node.port)
        assert list(send([seg, tmp_path / "back.dcm"], "PACS", itself)) == ["", ""]
        assert node.status() == before | {"instances": before["instances"] + 2}
    assert [settings.extras for settings in runs] == [("bed", "bounds", "clinical", "eqd2")]
    assert names(got_plain) == ["RTPLAN ACCUM", "RTDOSE ACCUM", "SEG PROBABILITY"]
    assert names(got_tps) == ["RTPLAN EQD2", "RTDOSE EQD2", "RTDOSE CLINICAL"]
    doses = [f"{kind} {name}" for kind in ("RTPLAN", "RTDOSE") for name in ("ACCUM", "LOW", "HIGH")]
    assert names(got_bounds) == [*doses, "SEG PROBABILITY"]
    for got, syntax in ((got_plain[-1], UNCOMPRESSED[0]), (got_bounds[-1], uid.RLELossless)):
        assert (got.SOPInstanceUID, got.file_meta.TransferSyntaxUID) == (seg.stem, syntax)
        assert np.array_equal(got.pixel_array, pydicom.dcmread(seg).pixel_array)


def test_a_kept_result_gains_the_extras_of_a_new_destination_and_dcmtk_takes_its_seg(node, serve, course, tmp_path):
    course.add_cbct()
    with serve():
        node.send(course.folder)
        node.case("accumulate", "kept")
    with closing(sqlite3.connect(node.data / "catalog.sqlite")) as catalog, catalog:  # as version 0.1.0 left it
        catalog.execute("UPDATE jobs SET request = json_remove(request, '$.settings.extras')")
    to = Destination(ae_title="STORESCP", host=LOOPBACK, port=free_port(), extras=["bed"])
    with storescp(tmp_path / "back", to.port), serve(to):
        node.case("accumulate", "sent")
    stored = sorted(names(map(pydicom.dcmread, (tmp_path / "back").iterdir())))
    assert stored == ["RTDOSE ACCUM", "RTDOSE BED", "RTPLAN ACCUM", "RTPLAN BED", "SEG PROBABILITY"]


def test_a_destination_without_the_seg_class_is_no_fault_and_one_that_fails_on_it_can_opt_out(node, serve, course):
    course.add_cbct()
    with pacs("OLD", seg_syntaxes=None) as (old, got_old), pacs("PICKY", seg_status=0xA900) as (picky, got_picky):
        with serve(old, picky):
            node.send(course.folder)
            assert "1 refused for PICKY" in node.case("accumulate", "refused")["reason"]
        with serve(old, picky.model_copy(update={"probability_maps": False})):
            reason = node.case("accumulate", "sent")["reason"]
    assert reason == "1 declined for OLD: it does not accept Segmentation Storage."
    assert names(got_old) == names(got_picky) == ["RTPLAN ACCUM", "RTDOSE ACCUM"]


def test_failed_registrations_are_accepted_or_left_out_one_by_one(node, serve, runs, course, cli):
    def release(series, *options):
        case = node.case("accumulate", "held")
        assert case["reason"] == f"{series} failed its checks."
        assert cli("release", case["id"], "--data-dir", node.data, *options).status == 0

    first, second, third = (course.add_cbct(day, SeriesDescription="bad")[0].SeriesInstanceUID for day in range(3))
    with serve():
        node.send(course.folder)
        node.case("accumulate", "held")
        node.send(course.folder / "rtplan.dcm")  # a review in between must neither forget the hold nor rerun the job
        release(first)
        release(second, "--exclude", second)
        release(third)
        case = node.case("accumulate", "kept")
    assert len(runs) == 4
    assert "not held" in cli("release", case["id"], "--data-dir", node.data).refusal
