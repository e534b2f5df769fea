import pytest
import torch

from dicomnode.cli.app import app
from dicomnode.errors import Refusal
from dicomnode.pipelines.points import read_points
from tests import builders


@pytest.mark.parametrize("command", [c.callback.__name__.replace("_", "-") for c in app.registered_commands])
def test_every_commands_help_has_an_example(cli, command):
    assert f"Example: dicomnode {command}" in cli(command, "--help").out


@pytest.mark.parametrize("command", ["synthesize", "accumulate", "dvh", "inspect"])
@pytest.mark.parametrize(("name", "cause"), [("notes.txt", "Not DICOM"), ("absent", "No such file")])
def test_what_is_not_dicom_is_refused(cli, tmp_path, command, name, cause):
    (tmp_path / "notes.txt").write_text("Dear colleague")
    out = ["--out", tmp_path / "out"] if command in ("synthesize", "accumulate") else []
    assert cause in cli(command, tmp_path / name, *out).refusal


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.97])
@pytest.mark.parametrize("name", ["ct/005.dcm", "rtstruct.dcm", "rtplan.dcm", "rtdose.dcm", "day_0/reg.dcm"])
def test_a_truncated_file_is_named_and_nothing_is_written(cli, course, tmp_path, name, share):
    course.add_cbct()
    content = (course.folder / name).read_bytes()
    (course.folder / name).write_bytes(content[: int(share * len(content))])
    refusal = cli("accumulate", course.folder, "--out", tmp_path / "out").refusal
    assert name in refusal
    assert "truncated" in refusal
    assert list(tmp_path.iterdir()) == [course.folder]


def test_a_result_never_overwrites_a_folder(cli, course):
    course.add_cbct()
    before = sorted(course.folder.rglob("*"))
    assert "is not empty" in cli("accumulate", course.folder, "--out", course.folder).refusal
    assert sorted(course.folder.rglob("*")) == before


@pytest.mark.parametrize("option", [("--diaphragm-mm", "nan"), ("--diaphragm-mm", 120), ("--phases", 1)])
def test_a_setting_out_of_range_is_refused(cli, course, tmp_path, option):
    refusal = cli("synthesize", course.folder, "--out", tmp_path / "out", *option).refusal
    assert option[0][2:].replace("-", "_") in refusal


@pytest.mark.parametrize("template", ["CT {percent}%", "SYNTH", "SYNTH 50% {percent}%", "SYNTH {percent.real} {0}"])
def test_a_phase_is_always_described_as_synthetic_with_one_percentage(cli, course, tmp_path, template):
    assert (
        "begin it with SYNTH"
        in cli("synthesize", course.folder, "--out", tmp_path / "out", "--phase-description", template).refusal
    )


def test_cuda_without_a_gpu_is_refused(cli, course, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no usable GPU" in cli("dvh", course.folder, "--device", "cuda").refusal


def test_labels_stay_text_on_the_terminal(cli, course):
    builders.edit(course.folder / "rtplan.dcm", RTPlanLabel="[/red]\x1b[2J")
    printed = cli("inspect", course.folder).out
    assert "[/red]" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    "content",
    [
        "x,y,z\n1.5,-2,3\n",
        "\ufeffX;Y;Z\r\n1,5;-2;3\r\n\r\n",
        "Landmarks\nname\tz (mm)\ty (mm)\tx (mm)\ncarina\t3\t-2\t1.5",
    ],
)
def test_points_are_read_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "points.csv").write_bytes(content.encode())
    assert read_points(tmp_path / "points.csv").tolist() == [[1.5, -2, 3]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2,3\n", "no header"),
        ("x,y,z\n1,,3\n", "Line 2"),
        ("x,y,z\n1,5,2,3\n", "decimal commas"),
        ("x,y,z", "no points"),
    ],
)
def test_ambiguous_points_are_refused(tmp_path, content, cause):
    (tmp_path / "points.csv").write_text(content)
    with pytest.raises(Refusal, match=cause):
        read_points(tmp_path / "points.csv")
