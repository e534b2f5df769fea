"""Every kind of object that we write: validated, sent to Orthanc, fetched back and read."""

import json
import subprocess

import numpy as np
import pydicom
import pytest
import torch
from pydicom import uid

from dicomnode.cli import compute
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.reg import read_deformation
from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.node.config import Config
from dicomnode.node.sections import Destination
from dicomnode.node.sender import send
from tests import builders
from tests.builders import circle, collect, prism
from tests.real_data import program
from tests.servers import LOOPBACK, free_port, orthanc, storescp
from tests.test_synthesis import thorax_ct
from tests.validators import our_errors

TEMPLATE = "SYNTH T={rounded}%"
RT = ("RTSTRUCT", "RTPLAN", "RTDOSE")


@pytest.fixture(scope="module")
def trip(tmp_path_factory):
    """A folder with the inputs, the results `course` and `breath`, and what Orthanc sent on in `back`."""
    folder = tmp_path_factory.mktemp("trip")
    course = builders.Course(folder / "input")
    course.add_cbct(error=(2, 0, 0))
    extras = ["bounds", "eqd2", "bed", "clinical"]
    compute.accumulate([course.folder], folder / "course", delivered=30, extra=extras, samples=8, sampler="laplace")
    slices = thorax_ct(folder / "thorax", range(-150, 131, 10), FrameOfReferenceUID="1.2.3.7")
    rois = [("GTV", prism(circle(12, (-70, 10)), [-10, 0])), ("Couch", prism(circle(160, count=5000), [0]))]
    kinds = {"GTV": "GTV", "Couch": "SUPPORT"}
    builders.structure_set(folder / "thorax/rs.dcm", rois, slices, kinds, FrameOfReferenceUID="1.2.3.7")
    compute.synthesize([folder / "thorax"], folder / "breath", phases=2, model="population", phase_description=TEMPLATE)

    port, onward = free_port(), free_port()
    files = sorted(folder.glob("*/dicom/*/*.dcm"))
    with orthanc(folder / "orthanc", port, onward) as call, storescp(folder / "back", onward):
        answers = send(files, Config(), Destination(ae_title="ORTHANC", host=LOOPBACK, port=port))
        assert {answer.state for answer in answers} == {"sent"}
        call("/modalities/dicomnode/store", call("/studies")[0].encode())
    return folder


def back(trip, written):
    (path,) = (trip / "back").glob(f"*.{written.stem}")
    return path


def one_of_each(trip):
    return [min(series.iterdir()) for series in sorted(trip.glob("*/dicom/*"))]


def test_every_object_comes_back_in_explicit_vr_with_the_same_values(trip):
    assert {path.parent.name.split("_")[0] for path in one_of_each(trip)} == {"CT", "REG", "SEG", "SR", "DOC", *RT}
    assert len(list((trip / "back").iterdir())) == len(list(trip.glob("*/dicom/*/*.dcm")))
    for path in one_of_each(trip):
        sent, got = pydicom.dcmread(path), pydicom.dcmread(back(trip, path))
        assert got.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
        assert "UN" not in {element.VR for element in got.iterall()}
        if "PixelData" in sent:
            assert np.array_equal(sent.pixel_array, got.pixel_array)
            del sent.PixelData, got.PixelData
        assert sent == got


def test_the_validators_find_nothing_before_or_after_the_trip(trip):
    for written in one_of_each(trip):
        for path in (written, back(trip, written)):
            assert our_errors(path, trip / "input/ct/001.dcm") == []
            if written.parent.name.startswith(RT):
                dumped = subprocess.run([program("drtdump"), path], capture_output=True, text=True, check=True)
                assert (dumped.stderr, "object" in dumped.stdout) == ("", True)


def test_the_phases_are_described_as_asked_and_the_clinical_plan_is_referenced_only_as_asked(trip):
    written = {path.parent.name: pydicom.dcmread(path) for path in one_of_each(trip)}
    described = [written[f"CT_400{k}"].SeriesDescription for k in range(3)]
    assert described == ["SYNTH T=0%", "SYNTH T=50%", "SYNTH 4D, AVG"]
    clinical = pydicom.dcmread(trip / "input/rtplan.dcm").SOPInstanceUID
    doses = {name: dose for name, dose in written.items() if dose.Modality == "RTDOSE"}
    of_it = [name for name, d in doses.items() if d.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == clinical]
    assert of_it == ["RTDOSE_5019"]
    assert doses["RTDOSE_5019"].PixelData == doses["RTDOSE_5003"].PixelData


def test_what_came_back_reads_as_what_was_computed(trip, cli):
    def returned(pattern):
        return [back(trip, path) for path in trip.glob(f"{pattern}/*.dcm")]

    computed = json.loads((trip / "course/summary.json").read_text())["structures"]["Cube"]["metrics"]
    cube = cli("dvh", *returned("course/dicom/RT*_500[23]"), trip / "input/rtstruct.dcm", "--json").json
    for found in (cube["structures"]["Cube"], cube["structures"]["Cube"]["tps"]):
        assert found["metrics"] == pytest.approx({name: row["delivered"] for name, row in computed.items()}, abs=0.03)
    eqd2 = read_dose(collect(*returned("course/dicom/RTDOSE_5015")).of_kind("RTDOSE"))
    assert float(eqd2.sample(torch.zeros(3))) == pytest.approx(61 * (3 + 61 / 30) / 5, abs=0.3)

    (registration,) = collect(*returned("course/dicom/REG_*")).of_kind("REG")
    to_cbct = read_deformation(registration, registration.detail["deformed"][0]["frame"], backward=False)
    assert to_cbct(torch.zeros(1, 3))[0] == pytest.approx([2 - 7, 4, -5], abs=0.3)
    (moved,) = read_structures(*collect(*returned("course/dicom/RTSTRUCT_*")).of_kind("RTSTRUCT"))
    assert moved.vertices()[:, :2].mean(0) == pytest.approx([2 - 7, 4], abs=0.5)

    phases = [read_ct(*collect(*returned(f"breath/dicom/CT_400{k}")).series.values()).values for k in range(4)]
    assert torch.equal(phases[3], phases[0].maximum(phases[1]))
    _, couch, *_ = read_structures(*collect(*returned("breath/dicom/RTSTRUCT_4100")).of_kind("RTSTRUCT"))
    assert np.hypot(*couch.vertices()[:, :2].T) == pytest.approx(160, abs=0.01)
    assert len(couch.vertices()) > 200
