"""The manual's examples run, and its links lead somewhere. Those of `train` and `evaluate` run in test_learning."""

import re
import shutil
import textwrap

import pytest

from dicomnode import api
from dicomnode.node.config import load_config
from tests import builders, snippets
from tests.real_data import ROOT
from tests.test_synthesis import thorax_ct

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def folder(tmp_path):
    course = builders.Course(tmp_path / "planning")
    course.add_cbct(error=(4, 0, 0))
    (tmp_path / "cbcts").mkdir()
    shutil.move(course.folder / "day_0", tmp_path / "cbcts")
    (tmp_path / "goals.txt").write_text("Cube Dmean < 60.5 Gy")
    (tmp_path / "landmarks.csv").write_text("x,y,z\n0,0,0\n")
    return tmp_path


def test_the_example_of_accumulate(folder):
    found = snippets.run("accumulate", folder)
    assert found["mean"]["delivered"] == pytest.approx(62 / 30, abs=0.005)
    assert found["course"]["alert"]["raised"]


def test_the_example_of_register(folder):
    (point,) = snippets.run("register", folder)["points"]
    assert [float(point[axis]) for axis in "xyz"] == pytest.approx([4 - 7, 4, -5], abs=0.3)


def test_the_example_of_dvh(folder):
    found = snippets.run("dvh", folder)
    assert found["plan"]["structures"]["Cube"]["metrics"]["V20Gy"] == 100
    assert "dose" in found["reason"].lower()
    with pytest.raises(api.Refusal, match="phases has no effect on dvh"):
        api.dvh(folder / "planning", phases=4)


def test_the_example_of_synthesize(tmp_path):
    tumour = builders.prism(builders.circle(10, (-60, 20)), [-25, -20, -15])
    builders.structure_set(tmp_path / "thorax/rtstruct.dcm", [("GTV", tumour)], thorax_ct(tmp_path / "thorax"))
    found = snippets.run("synthesize", tmp_path)
    assert 2 < found["excursion"]["likely"] < 12
    heights = [position["z"] for position in found["motion"]["structures"]["GTV"]["path_mm"]]
    assert heights[2] - heights[0] == pytest.approx(found["excursion"]["likely"], rel=0.2)


@pytest.mark.parametrize("page", ["tutorial.md", "alerts.md", "own-model.md", "security.md"])
def test_each_configuration_is_valid(page, tmp_path):
    found = snippets.blocks(page, "toml")
    assert found
    for block in found:
        (tmp_path / "node.toml").write_text(textwrap.dedent(block))
        load_config(tmp_path / "node.toml")


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            titles = re.findall(r"(?m)^#+ (.+)", target.read_text()) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)]
            broken += [] if target.exists() and anchor in anchors else [(page.name, path, anchor)]
    assert broken == []
