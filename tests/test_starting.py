"""What a command imports, and what it does when the GPU is full."""

import json
import logging
import subprocess
import sys

import pytest
import torch

from dicomnode.node import compute
from dicomnode.node.catalog import Catalog
from dicomnode.pipelines import dvh
from dicomnode.pipelines.devices import FELL_BACK, or_on_the_cpu
from dicomnode.report import folder
from tests.real_data import ROOT

FULL = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_and_status_start_without_torch(tmp_path):
    Catalog(tmp_path, create=True).engine.dispose()
    for arguments in (["--help"], ["status", "--data-dir", tmp_path]):
        modules = imported("-m", "dicomnode", *arguments)
        assert "dicomnode.cli.main" in modules
        assert not modules & {"torch", "numba"}


def test_the_gpu_benchmark_runs_with_only_the_numerical_packages():
    modules = imported("-m", "benchmarks.gpu", "--pixel-mm", 6, "--runs", 1)
    assert "dicomnode.dose.course" in modules
    assert not modules & {"pydicom", "pydantic", "safetensors", "SimpleITK", "dicomnode.pipelines", "tests"}


@pytest.mark.parametrize("error", FULL)
def test_a_full_gpu_hands_over_to_the_cpu_with_a_line_in_the_log(cli, course, tmp_path, monkeypatch, caplog, error):
    devices, write = [], folder.write_result

    def write_until_full(result, to):
        if len(devices) == 1:
            (to / "half").touch()
            raise error
        write(result, to)

    monkeypatch.setattr(dvh, "choose_device", lambda wanted: devices.append(wanted) or torch.device("cpu"))
    monkeypatch.setattr(folder, "write_result", write_until_full)
    with caplog.at_level(logging.WARNING):
        assert cli("dvh", course.folder, "--device", "cuda", "--out", tmp_path / "out").status == 0
    assert devices == ["cuda", "cpu"]
    assert caplog.messages == [FELL_BACK]
    assert json.loads((tmp_path / "out/summary.json").read_text())["device"] == "cpu"
    assert not list(tmp_path.rglob("half"))


@pytest.mark.parametrize(
    ("error", "wanted"), [(RuntimeError("CUDA error: an illegal access"), "auto"), (FULL[0], "cpu")]
)
def test_no_other_fault_is_tried_again(error, wanted):
    tried = []

    def attempt(device):
        tried.append(device)
        raise error

    with pytest.raises(RuntimeError):
        or_on_the_cpu(attempt, wanted)
    assert tried == [wanted]


def test_a_job_hands_over_too(serve, node, course, runs, monkeypatch, capsys):
    stand_in = compute.accumulate

    def on_a_full_gpu(case, settings, *given, **more):
        if settings.device != "cpu":
            raise FULL[0]
        return stand_in(case, settings, *given, **more)

    monkeypatch.setattr(compute, "accumulate", on_a_full_gpu)
    course.add_cbct()
    with serve():
        node.send(course.folder)
        node.case("accumulate", "kept")
    assert [settings.device for settings in runs] == ["cpu"]
    assert FELL_BACK in capsys.readouterr().out
