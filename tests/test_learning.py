"""`train` and `evaluate`, on phantoms that breathe by a formula."""

import json
import pickle
import shutil
from typing import get_args

import numpy as np
import pytest
import safetensors.torch
import torch

from dicomnode.choices import Loss
from dicomnode.dicom.phases import measured_scans
from dicomnode.errors import Refusal
from dicomnode.motion.augmentation import augmented
from dicomnode.motion.network import Generator
from dicomnode.motion.training import Trainer
from dicomnode.pipelines import train
from dicomnode.pipelines.labels import labels_of
from dicomnode.pipelines.models import load_model, model_bytes
from dicomnode.pipelines.training_set import drawn_lots
from tests import builders, scoring, snippets
from tests.test_synthesis import thorax_hu

CPU, SMALL = torch.device("cpu"), ("--size", 32, "--width", 8)
DEPTHS_MM = {"SECRET-A": 14, "SECRET-B": 18}
STATES = {10: 1.0, 50: 0.4, 70: 0.0}  # end-exhale is not the phase at 50%
LANDMARKS = np.array([[-62.0, 22, -15], [70, 30, -50], [-70, -10, 40]])


def origin(x, y, z, depth_mm):
    """Where tissue came from: all below z = -60 has sunk by the depth, and all in front of y = -60 risen a fifth."""
    return x, y + depth_mm / 5 * ((40 - y) / 100).clip(0, 1), z + depth_mm * ((110 - z) / 170).clip(0, 1)


def write_4dct(folder, patient, depth_mm, states=STATES):
    uids = {"StudyInstanceUID": f"1.5.{depth_mm}", "FrameOfReferenceUID": f"1.6.{depth_mm}", "PatientID": patient}
    for percent, state in states.items():
        slices = builders.ct(
            folder / str(percent),
            lambda *at, mm=state * depth_mm: thorax_hu(*origin(*at, mm)),
            range(-150, 131, 6),
            size=(42, 54),
            spacing=(6, 6),
            SeriesDescription=f"{patient}, Gated, {percent}.0%",
            **uids,
        )
        moved = LANDMARKS.copy()
        for _ in range(20):
            moved += LANDMARKS - np.transpose(origin(*moved.T, state * depth_mm))
        np.savetxt(folder / f"{percent}.csv", moved, delimiter=",", header="x,y,z", comments="")
        ball = [
            np.c_[builders.circle(np.sqrt(20**2 - (z - moved[0, 2]) ** 2), moved[0, :2]), np.full(90, z)]
            for z in range(-150, 131, 6)
            if abs(z - moved[0, 2]) < 19
        ]
        builders.structure_set(folder / f"{percent}.dcm", [(f"Tumor_c{percent}", ball)], slices, **uids)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    for patient, depth_mm in DEPTHS_MM.items():
        write_4dct(folder / "export" / patient, patient, depth_mm)
    return folder


@pytest.fixture(scope="module")
def labels(clinic):
    (scan,) = measured_scans(builders.collect(clinic / "export/SECRET-A"))
    return labels_of(scan, 32, clinic / "cache", CPU)


@pytest.fixture
def training(cli, clinic, tmp_path):
    def run(*options, out="model"):
        return cli("train", clinic / "export", "--cache", clinic / "cache", "--json", "--out", tmp_path / out, *options)

    return run


def test_end_exhale_is_found_by_its_diaphragm_and_both_amplitudes_are_measured(labels):
    assert [label.diaphragm_mm for label in labels] == pytest.approx([14, 5.6], rel=0.12)
    assert labels[0].surface_mm == pytest.approx(14 / 5, abs=0.6)  # a tenth of a voxel


def test_training_lowers_the_held_out_error_and_the_model_synthesises(cli, clinic, training, tmp_path):
    outcome = training(*SMALL, "--epochs", 80, "--amplitude", "surface", "--held-out", "SECRET-B")
    errors = outcome.json["held_out_error_mm"]
    assert errors["trained"] < 0.4 * min(errors["start"], errors["no motion"])
    assert outcome.json["training"] == outcome.json["held_out"] == {"patients": 1, "4dcts": 1, "phase_pairs": 2}
    card = (tmp_path / "model/model.md").read_text()
    assert "Not validated" in card and "SECRET" not in card + outcome.out + outcome.error

    scan, surface_mm = clinic / "export/SECRET-B", 18 / outcome.json["diaphragm_per_surface"]
    options = "--surface-mm", surface_mm, "--input-state", "exhale", "--phases", 2, "--points", scan / "70.csv"
    model = tmp_path / "model/model.safetensors"
    assert cli("synthesize", scan / "70", "--model", model, *options, "--out", tmp_path / "out").status == 0
    assert scoring.mean_distance(scoring.table(tmp_path / "out/points.csv")[:3, 1:], scoring.table(scan / "10.csv")) < 3
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert not any("baselines" in note for note in summary["notes"])
    assert summary["diaphragm_source"].startswith("predicted from")
    assert summary["diaphragm_mm"] == pytest.approx(18, rel=0.2)


def test_a_run_that_is_stopped_goes_on_to_the_same_model(training, tmp_path, monkeypatch):
    whole = training(*SMALL, "--epochs", 3, out="whole").json
    steps, real = [], Trainer.step

    def step(*arguments):
        steps.append(arguments[-1])
        if len(steps) == 4:
            raise Refusal("The power went.")
        return real(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(train, "CHECKPOINT_SECONDS", 0)
    assert training(*SMALL, "--epochs", 3).status == 2
    assert "other options" in training(*SMALL, "--epochs", 3, "--loss", "field").error
    assert training(*SMALL, "--epochs", 3).json["sha256"] == whole["sha256"]
    assert len(steps) == 4 + 3

    further = training("--from", tmp_path / "whole", "--epochs", 1, out="further").json
    assert further["held_out_error_mm"]["start"] == pytest.approx(whole["held_out_error_mm"]["trained"], abs=0.002)


def test_a_folder_with_other_files_is_not_trained_into(training, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("ours")
    assert "not empty" in training(*SMALL).refusal
    assert (tmp_path / "model/model.safetensors").read_text() == "ours"


def test_a_4dct_with_a_missing_slice_is_named_and_left_out(cli, clinic, labels, tmp_path):
    shutil.copytree(clinic / "export", tmp_path / "export")
    (tmp_path / "export/SECRET-B/50/020.dcm").unlink()
    options = "--cache", clinic / "cache", "--epochs", 1, "--json", "--out", tmp_path / "model"
    summary = cli("train", tmp_path / "export", *SMALL, *options).json
    assert "has a gap" in summary["left_out"][0] and "not validated" in summary["notes"][-1]
    assert "SECRET" not in (tmp_path / "model/model.md").read_text() + (tmp_path / "model/summary.json").read_text()
    assert summary["held_out_error_mm"]["trained"] is None
    assert not load_model(model_bytes(tmp_path / "model")).validated


@pytest.mark.parametrize(
    ("descriptions", "sizes"),
    [
        (["0% In", "50% In", "100% In", "50% Ex", "0% Ex"], [5]),
        (["T=0%,PR=95%->5%", "T=30%,PR=25%->35%", "T=50%,PR=46%->54%", "Ave-IP"], [3]),
        (["CT 0%", "CT 30%", "CT 50%", "CT 0-90%"], [3]),
        (["I1, Gated, 0.0%", "I2, Gated, 30.0%", "I3, Gated, 50.0%"], [3]),
        (["Scan 0%", "Scan 20%", "Scan 40%", "Scan 60%", "Again 10%", "Again 50%", "Again 90%"], [3, 4]),
    ],
)
def test_4dcts_are_found_as_scanners_describe_them(tmp_path, descriptions, sizes):
    for number, description in enumerate(descriptions):
        builders.ct(tmp_path / str(number), lambda x, y, z: 0 * x, [0, 3], SeriesDescription=description)
    collection = builders.collect(tmp_path)
    for scan in (scans := list(measured_scans(collection))):
        scan.check(collection)
    assert sorted(len(scan.series) for scan in scans) == sizes


def test_a_patient_stays_on_their_side_of_the_split_as_others_come():
    first, later = ({f"P{number}" for number in range(count)} for count in (40, 200))
    assert drawn_lots(later, 0) & first == drawn_lots(first, 0)
    assert len(drawn_lots(later, 0)) == pytest.approx(40, abs=12)


def test_a_static_ct_is_no_4dct(cli, course, tmp_path):
    for command in ("train", "evaluate"):
        assert "no 4DCT" in cli(command, course.folder, "--out", tmp_path / command).refusal


@pytest.mark.parametrize("loss", get_args(Loss))
def test_each_loss_reaches_every_weight_and_none_moves_tissue_at_amplitude_zero(labels, loss):
    torch.manual_seed(0)
    generator, cubes = Generator(32, 4), augmented(labels[0].load(CPU), 32, np.random.default_rng(0))
    before = {name: weight.clone() for name, weight in generator.named_parameters() if name.endswith("weight")}
    Trainer(generator, loss, CPU).step(cubes, 12.0, 0.1)
    assert not any(weight.equal(generator.get_parameter(name)) for name, weight in before.items())
    assert not generator(cubes.exhale, 0.0).any()
    assert generator(cubes.exhale, 9.0).equal(generator(cubes.exhale, 9.0))


def test_evaluate_scores_the_models_beside_no_motion(cli, clinic, tmp_path):
    scan = clinic / "export/SECRET-A"
    summary = cli("evaluate", scan, "--landmarks", scan, "--json", "--out", tmp_path / "out").json
    still, *models = (summary["end_inhale"][name] for name in ("no motion", "population", "network"))
    moved = scoring.table(scan / "10.csv")
    assert still["landmark_error_mm"] == pytest.approx(scoring.mean_distance(LANDMARKS, moved), abs=0.01)
    assert still["ROI Tumor: centre_error_mm"] == pytest.approx(np.linalg.norm(moved[0] - LANDMARKS[0]), abs=0.5)
    for scores in models:
        for key in ("landmark_error_mm", "lung_volume_variation_percent", "ROI Tumor: centre_error_mm"):
            assert scores[key] < 0.7 * still[key]
        assert scores["mae_hu"] < still["mae_hu"]
        assert scores["ssim"] > still["ssim"] and scores["Lungs: dice"] > still["Lungs: dice"]
    assert (tmp_path / "out/report.html").read_text().count("data:image/png") == 2


def test_the_manuals_examples_train_a_model_and_score_one(clinic, tmp_path):
    for name, folder in (("4dcts", "export"), ("other_4dct", "export/SECRET-A"), ("labels", "cache")):
        (tmp_path / name).symlink_to(clinic / folder)
    assert snippets.run("train", tmp_path)["card"]["left_out"] == []
    assert load_model(model_bytes(tmp_path / "model")).size == 32
    scores = snippets.run("evaluate", tmp_path)["scores"]["end_inhale"]
    assert scores["population"]["field_error_mm"] < scores["no motion"]["field_error_mm"]


class Payload:
    def __reduce__(self):
        return pytest.fail, ("loading a model ran code",)


def test_a_file_that_is_not_a_whole_model_is_refused_and_never_run():
    tensors = safetensors.torch.load(model_bytes("network"))
    changes = {"last.bias": torch.full((3,), torch.nan)}, {"size": torch.tensor(2**40)}, {"format": torch.tensor(2)}
    for content in (
        pickle.dumps(Payload()),
        model_bytes("network")[:-9],
        *(safetensors.torch.save(tensors | c) for c in changes),
    ):
        with pytest.raises(Refusal, match="model file"):
            load_model(content)
