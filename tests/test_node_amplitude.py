import json
from pathlib import Path

import pytest

from tests.builders import PATIENT_ID
from tests.scoring import objects_in
from tests.stand_in import compute_here
from tests.test_synthesis import thorax_ct


@pytest.fixture
def runs(monkeypatch):
    compute_here(monkeypatch)


def test_a_patients_amplitude_comes_before_the_routes_and_each_result_says_which_it_has(cli, node, serve, tmp_path):
    def result():
        folder = Path(node.case("synthesize", "kept")["result"])
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["diaphragm_source"] in objects_in(folder / "dicom", "CT")[0].DerivationDescription
        return summary["diaphragm_mm"], summary["diaphragm_source"]

    settings = {"diaphragm_mm": 20, "diaphragm_per_surface": 6, "phases": 2}
    with serve(routes=[{"pipeline": "synthesize", "settings": settings}]):
        command = "set-amplitude", PATIENT_ID, "--data-dir", node.data
        assert "one of" in cli(*command).refusal
        assert "either" in cli("set-trace", *command[1:]).refusal
        assert "Nothing has arrived" in cli(*command, "--surface-mm", 1.5).out
        thorax_ct(tmp_path / "ct")
        node.send(tmp_path / "ct")
        assert result() == (9, "1.5 mm at the body surface, set for the patient, times 6, the calibration given")
        assert cli(*command, "--clear").status == 0
        assert result() == (20, "from the route")
