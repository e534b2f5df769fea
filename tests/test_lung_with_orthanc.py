"""Orthanc pushes a real lung CT to a node, and everything is checked on what Orthanc gets back."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from rt_utils import RTStructBuilder

from tests.real_data import ROOT, unpacked
from tests.scoring import ct_image, objects_in
from tests.servers import Node, free_port, orthanc
from tests.validators import our_errors

PHASES = [f"{phase}.0%" for phase in range(0, 100, 10)]


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    """A folder for each label, with ct/ and rtstruct/."""
    folder, port = tmp_path_factory.mktemp("lung"), free_port()
    node, config = Node(folder), folder / "dicomnode.toml"
    config.write_text((ROOT / "storescp_config/dicomnode.toml").read_text().replace("4242", str(port)))
    with orthanc(folder / "orthanc", port, node.port) as call:
        for file in unpacked("lung").rglob("*.dcm"):
            call("/instances", file.read_bytes())
        sent, (study,) = call("/series"), call("/studies")
        node.start("--config", config, "--quiet-seconds", "5")
        try:
            call("/modalities/dicomnode/store", study.encode())
            node.case("synthesize", "sent")
        finally:
            assert node.stop() == 0
        assert call("/studies") == [study]
        for series in (s for s in call("/series?expand") if s["ID"] not in sent):
            tags = series["MainDicomTags"]
            into = folder / "back" / tags["SeriesDescription"].removeprefix("SYNTH 4D, ") / tags["Modality"].lower()
            into.mkdir(parents=True)
            for instance in series["Instances"]:
                (into / f"{instance}.dcm").write_bytes(call(f"/instances/{instance}/file"))
    return folder / "back"


def hounsfield(folder):
    return sitk.GetArrayFromImage(ct_image(folder))


def read_with_rt_utils(folder):
    (path,) = (folder / "rtstruct").iterdir()
    return RTStructBuilder.create_from(str(folder / "ct"), str(path))


def test_orthanc_gets_ten_phases_the_average_and_the_mip_each_with_a_structure_set(received):
    assert {folder.name for folder in received.iterdir()} == {
        *PHASES,
        "AVG",
        "MIP",
        "SYNTH 4D OCCUPANCY",
        "SYNTH 4D REPORT",
    }
    for folder in (received / name for name in (*PHASES, "AVG", "MIP")):
        slices, (structures,) = objects_in(folder, "CT"), objects_in(folder, "RTSTRUCT")
        (series,) = structures.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0][0x30060014]
        assert len(slices) == 99
        assert {i.ReferencedSOPInstanceUID for i in series.ContourImageSequence} == {s.SOPInstanceUID for s in slices}


def test_the_phase_that_the_input_was_gated_at_is_the_input(received):
    source, same = ct_image(unpacked("lung") / "ct"), ct_image(received / "40.0%/ct")
    assert np.allclose([same.GetOrigin(), same.GetSpacing()], [source.GetOrigin(), source.GetSpacing()], atol=1e-3)
    assert np.array_equal(sitk.GetArrayFromImage(same), sitk.GetArrayFromImage(source))


def test_the_average_and_the_mip_are_those_of_the_phases(received):
    phases = np.array([hounsfield(received / phase / "ct")[::8] for phase in PHASES])
    assert np.abs(hounsfield(received / "AVG/ct")[::8] - phases.mean(0)).max() <= 1
    assert np.array_equal(hounsfield(received / "MIP/ct")[::8], phases.max(0))


def test_rt_utils_finds_the_tumour_on_its_tissue_lower_at_inhale_and_inside_the_envelope(received):
    envelope, heights = read_with_rt_utils(received / "MIP").get_roi_mask_by_name("IGTV^synth"), {}
    wider = read_with_rt_utils(received / "MIP").get_roi_mask_by_name("Env95_GTV^synth")
    for phase in ("0.0%", "50.0%"):
        structures = read_with_rt_utils(received / phase)
        (name,) = (name for name in structures.get_roi_names() if name.startswith("Tumor"))
        tumour = structures.get_roi_mask_by_name(name)
        assert np.median(hounsfield(received / phase / "ct").transpose(1, 2, 0)[tumour]) > -100
        assert envelope[tumour].mean() > 0.99
        assert wider[tumour].all()
        heights[phase] = 3.0 * tumour.nonzero()[2].mean()
    assert 1 < heights["50.0%"] - heights["0.0%"] < 15


@pytest.mark.parametrize("kind", ["0.0%/ct", "0.0%/rtstruct", "AVG/ct", "MIP/ct", "MIP/rtstruct"])
def test_dciodvfy_finds_no_error(received, kind):
    path = next((received / kind).iterdir())
    assert pydicom.dcmread(path).Manufacturer == "dicomnode"
    assert our_errors(path, next((unpacked("lung") / "ct").iterdir())) == []
