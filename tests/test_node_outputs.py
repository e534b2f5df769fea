"""Who gets what, and holds that a job raises. The node runs in this process, with a stand-in for the registration."""

import sqlite3
import time
from contextlib import closing

import numpy as np
import pydicom
from pydicom import uid
from pynetdicom import build_context
from pynetdicom.dimse_primitives import C_ECHO
from pynetdicom.sop_class import Verification

from dicomnode.node.answers import Answer
from dicomnode.node.config import Config
from dicomnode.node.network import associated
from dicomnode.node.sections import Destination
from dicomnode.node.sender import send
from tests.builders import edit
from tests.servers import LOOPBACK, free_port, storescp
from tests.stand_in import UNCOMPRESSED, names, pacs


def test_each_destination_gets_only_what_it_asks_for_and_our_seg_routed_back_is_no_work(
    node, serve, runs, course, tmp_path
):
    course.add_cbct()
    with (
        pacs("PLAIN") as (plain, got_plain),
        pacs("BOUNDS", [*UNCOMPRESSED, uid.RLELossless], extras=["bounds"]) as (bounds, got_bounds),
        pacs("TPS", extras=["eqd2", "clinical"], probability_maps=False) as (tps, got_tps),
        serve(plain, bounds, tps, routes=[{"pipeline": "accumulate", "settings": {"extras": ["bed"]}}]),
    ):
        node.send(course.folder)
        assert node.case("accumulate", "sent")["reason"] == ""
        (seg,) = node.data.glob("results/*/dicom/SEG_5004/*.dcm")
        got_plain[-1].save_as(tmp_path / "back.dcm", enforce_file_format=True)
        edit(tmp_path / "back.dcm", Manufacturer="A PACS")
        before, itself = node.status(), Destination(ae_title="DICOMNODE", host=LOOPBACK, port=node.port)
        assert list(send([seg, tmp_path / "back.dcm"], Config(ae_title="PACS"), itself)) == [Answer(), Answer()]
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


def test_a_response_waits_for_the_sender_however_late_it_looks():
    with pacs("PACS") as (to, _), associated(Config(), to, [build_context(Verification)], patience=2) as association:
        request = C_ECHO()
        request.MessageID, request.AffectedSOPClassUID = 1, Verification
        association.dimse.send_msg(request, association.accepted_contexts[0].context_id)
        time.sleep(0.3)
        assert association.dimse.get_msg(block=True)[1].Status == 0
