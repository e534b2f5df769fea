"""The GPU must give what the CPU gives."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from dicomnode.node.presence import own_gpu
from dicomnode.pipelines.devices import FELL_BACK
from tests import scoring
from tests.breathing_phantom import BreathingCourse, scan
from tests.builders import FRAME, edit
from tests.real_data import ROOT
from tests.test_learning import SMALL, write_4dct
from tests.test_regs import OTHER, deformable_reg, linear
from tests.test_synthesis import thorax_ct

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture
def on_both(cli, tmp_path):
    def run(*arguments):
        for device in ("cpu", "cuda"):
            assert cli(*arguments, "--device", device, "--out", tmp_path / device).status == 0
        return tmp_path / "cpu", tmp_path / "cuda"

    return run


@pytest.mark.parametrize("matched", [True, False])
def test_accumulation(on_both, course, matched):
    course.add_cbct(error=(4, 0, 0), matched=matched)
    summaries = [json.loads((out / "summary.json").read_text()) for out in on_both("accumulate", course.folder)]
    assert summaries[1]["device"] == "cuda"
    cpu, cuda = (summary["structures"]["Cube"]["metrics"]["Dmean"] for summary in summaries)
    assert cuda == pytest.approx(cpu, abs=0.005)


def test_dvhs_through_a_deformation(on_both, course):
    edit(course.folder / "rtdose.dcm", FrameOfReferenceUID=OTHER)
    deformable_reg(course.folder / "reg.dcm", OTHER, FRAME, linear)
    cpu, cuda = (json.loads((out / "summary.json").read_text())["structures"] for out in on_both("dvh", course.folder))
    assert cuda["Cube"]["metrics"] == pytest.approx(cpu["Cube"]["metrics"], abs=0.01)


def test_synthesis(on_both, tmp_path):
    thorax_ct(tmp_path / "ct")
    (tmp_path / "points.csv").write_text("x,y,z\n-62,22,-15\n")
    folders = on_both("synthesize", tmp_path / "ct", "--points", tmp_path / "points.csv")
    cpu, cuda = (scoring.table(out / "points.csv") for out in folders)
    assert cuda == pytest.approx(cpu, abs=0.05)


def likely_and_interval(row, word):
    return [row[key] for key in (word, "low", "high")]


@pytest.mark.parametrize("measured", [False, True])
def test_targets_and_4d_dose(on_both, tmp_path, measured):
    BreathingCourse.drawn(16, 0.5, 0, 0).write_planning(tmp_path / "input", 5)
    for percent in (0, 25, 50, 75) if measured else ():
        scan(tmp_path / f"input/{percent}", [np.cos(np.pi * percent / 100) ** 2], 16, f"{percent}%")
    (tmp_path / "points.csv").write_text("x,y,z\n-62,22,-15\n")
    folders = on_both("synthesize", tmp_path / "input", "--phases", 2, "--points", tmp_path / "points.csv")
    cpu, cuda = (json.loads((out / "summary.json").read_text()) for out in folders)
    for read, within in (
        (lambda s: likely_and_interval(s["structures"]["GTV"]["excursion_mm"]["z"], "likely"), 0.3),
        (lambda s: likely_and_interval(s["doses"][0]["structures"]["GTV"]["metrics"]["Dmean"], "breathing"), 0.3),
        (lambda s: np.cbrt(s["structures"]["GTV"]["confidence_envelope_cc"]), 0.05),
    ):
        assert read(cuda) == pytest.approx(read(cpu), abs=within)
    assert (cuda["comparison"] if measured else cuda)["synthetic"]


def test_a_breathing_course(on_both, tmp_path):
    BreathingCourse.drawn(16, 0.2, 1, 0).write(tmp_path / "input")
    folders = on_both("accumulate", tmp_path / "input", "--extra", "bounds", "--mesh-mm", 14)
    cpu, cuda = (json.loads((out / "summary.json").read_text())["structures"]["GTV"] for out in folders)
    cpu, cuda = (likely_and_interval(roi["metrics"]["Dmean"], "delivered") for roi in (cpu, cuda))
    assert cuda == pytest.approx(cpu, rel=0.02)


def test_total_variation(on_both, tmp_path):
    write_4dct(tmp_path, "A", 14)
    folders = on_both("register", tmp_path / "70", tmp_path / "10", "--method", "tv", "--points", tmp_path / "70.csv")
    cpu, cuda = (scoring.table(out / "points.csv") for out in folders)
    assert cuda == pytest.approx(cpu, abs=0.3)


@pytest.mark.parametrize("command", [("train", *SMALL, "--epochs", 2), ("evaluate",)])
def test_training_and_evaluation(on_both, tmp_path, command):
    write_4dct(tmp_path / "4dct", "A", 14)
    summaries = (json.loads((out / "summary.json").read_text()) for out in on_both(*command, tmp_path / "4dct"))
    cpu, cuda = (
        s["history"][0]["training_mm"] if "history" in s else s["end_inhale"]["network"]["mae_hu"] for s in summaries
    )
    assert cuda == pytest.approx(cpu, rel=0.05)


def test_the_gpu_that_a_worker_takes_is_the_one_that_its_computation_sees(tmp_path):
    command = [sys.executable, "-c", "from dicomnode.pipelines.devices import gpu_uuids; print(*gpu_uuids())"]
    with own_gpu(tmp_path) as gpu:
        seen = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu}, text=True)
        assert [path.name for path in tmp_path.iterdir()] == [f"gpu-{seen.strip()}.lock"]


def test_a_fraction_and_ten_phases_fit_in_8_gb_and_are_the_cpus():
    said = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", "--runs", "1"], cwd=ROOT, text=True)
    assert said.count("largest difference") == 2


def test_a_card_without_room_hands_over_to_the_cpu(cli, course, caplog):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        assert cli("dvh", course.folder, "--device", "cuda", "--json").json["device"] == "cpu"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert FELL_BACK in caplog.messages
