"""The GPU must give what the CPU gives."""

import json

import pytest
import torch

from tests import scoring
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


def test_synthesis(on_both, tmp_path):
    thorax_ct(tmp_path / "ct")
    (tmp_path / "points.csv").write_text("x,y,z\n-62,22,-15\n")
    folders = on_both("synthesize", tmp_path / "ct", "--points", tmp_path / "points.csv")
    cpu, cuda = (scoring.table(out / "points.csv") for out in folders)
    assert cuda == pytest.approx(cpu, abs=0.05)
