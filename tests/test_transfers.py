"""Series and objects as senders really bring them, to a receiver in this process."""

import numpy as np
from pydicom import uid
from sqlalchemy import func, select

from dicomnode.node.tables import Instance, Job
from tests import builders
from tests.encodings import listening


def count(node, table):
    with node.catalog.transaction() as session:
        return session.scalar(select(func.count()).select_from(table))


def test_one_slice_an_association_with_a_pause_half_way_is_one_run_on_the_whole_series(course, tmp_path):
    slices = sorted((course.folder / "ct").iterdir())
    with listening(tmp_path / "node") as node:
        for path in (course.folder / "rtstruct.dcm", *slices[:10]):
            node.send(path)
        (case,) = node.cases()
        assert (case["state"], count(node, Job)) == ("held", 0)
        assert "lacks 11 of the 21 slices" in case["reason"]
        for path in slices[10:]:
            node.send(path)
        assert ([case["state"] for case in node.cases()], count(node, Job)) == (["queued"], 1)


def test_a_dose_of_80_mb_and_a_series_of_1500_slices_are_taken(tmp_path):
    (image,) = builders.ct(tmp_path / "ct", builders.limb, [0], size=(8, 8))
    dose = builders.dose(tmp_path / "dose.dcm", builders.slope, [0, 1], GridFrameOffsetVector=list(range(80)))
    dose.update({"Rows": 512, "Columns": 512, "NumberOfFrames": 80, "PixelData": np.ones(80 * 2**18, "<u4").tobytes()})
    with listening(tmp_path / "node") as node:
        association = node.associate(*((each.SOPClassUID, uid.ImplicitVRLittleEndian) for each in (image, dose)))
        statuses = [association.send_c_store(dose).Status]
        for number in range(1500):
            image.update({"SOPInstanceUID": f"1.2.5.{number}", "ImagePositionPatient": [0, 0, number]})
            statuses.append(association.send_c_store(image).Status)
        association.release()
        assert (set(statuses), count(node, Instance)) == ({0}, 1501)
        assert {case["pipeline"]: case["state"] for case in node.cases()}["synthesize"] == "queued"
