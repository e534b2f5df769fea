"""The package as users get it, away from the checkout. It borrows this environment's libraries."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.real_data import ROOT, program
from tests.scoring import objects_in


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it would be committed."""
    folder, git = tmp_path_factory.mktemp("repository"), program("git")
    for name in run(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m", "All"],
    ):
        run(git, *step, cwd=folder)
    return folder


def install(requirement, folder):
    """Returns the installed package."""
    venv.create(folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", requirement, cwd=folder)
    (site,) = folder.glob("lib/*/site-packages")
    # A path in a .pth file has its own .pth files left unread, so the editable install stays out of sight.
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in run(folder / "bin/python", "-c", "import dicomnode; print(dicomnode.__file__)", cwd=folder)
    return site / "dicomnode"


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return install(next(folder.glob("*.whl")), folder / "venv")


def test_a_git_url_installs_the_same_files_as_the_wheel_and_none_is_left_behind(repository, from_wheel, tmp_path):
    def files(package):
        found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {str(path.relative_to(package)): path.read_bytes() for path in found}

    models = {f"models/{name}": content for name, content in files(repository / "models").items()}
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "venv")
    assert files(from_git) == files(from_wheel) == files(repository / "dicomnode") | models


def test_the_installed_demo_gets_a_4dct_and_a_delivered_dose_back(from_wheel, tmp_path):
    printed = run(from_wheel.parents[3] / "bin/dicomnode", "demo", "--out", "demo", cwd=tmp_path)
    assert printed.endswith(f"{tmp_path / 'demo/report.html'}\n")
    assert "<strong>ALERT" in (tmp_path / "demo/report.html").read_text()
    assert "DVH of GTV" in (tmp_path / "demo/report.html").read_text()
    assert len({image.SeriesInstanceUID for image in objects_in(tmp_path / "demo/dicom", "CT")}) == 12
    doses = [dose.SeriesDescription for dose in objects_in(tmp_path / "demo/dicom", "RTDOSE")]
    assert doses == ["SYNTH 4D DOSE", "ACCUM 3/5 fx"]
    # The phantom's tumour drifts out of the high dose.
    coverage = json.loads((tmp_path / "demo/summary.json").read_text())["structures"]["PTV"]["metrics"]["D98%"]
    assert coverage["low"] <= coverage["delivered"] <= coverage["high"] < coverage["planned"]
