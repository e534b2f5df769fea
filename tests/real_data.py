"""The public data sets, which are not part of the project. See docs/development.md."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import filelock
import pytest

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("DICOMNODE_SHARED", ROOT.parent / "shared"))
CACHE = ROOT / ".cache"
TARGETS = {"head_neck": "ptv54", "lung": "Tumor_c40", "pancreas": "ROI"}


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and nothing may be skipped in CI")
    pytest.skip(f"{what} is missing")


def _made_once(folder, make):
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            staging = folder.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            make(staging)
            staging.rename(folder)
    return folder


def unpacked(name):
    archive = SHARED / "data" / f"{name}.tar.xz"
    if not archive.exists():
        missing(f"the data set {archive}")

    def extract(folder):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")

    return _made_once(CACHE / name, extract) / name


def simulated_course(*options, anatomy="head_neck"):
    """A course on that anatomy's CT from the independent simulator, with input/ and truth/."""
    source = unpacked(anatomy) / ("planning" if anatomy == "pancreas" else "")
    command = [sys.executable, SHARED / "tools/simulate_course.py", source / "ct", source / "rtstruct.dcm"]
    prefix = "course" if anatomy == "head_neck" else f"course_{anatomy}"
    return _made_once(
        CACHE / "_".join([prefix, *options]).replace("-", "").replace(".", "p"),
        lambda folder: subprocess.run([*command, "--target", TARGETS[anatomy], "--out", folder, *options], check=True),
    )


def program(name):
    """A system program. pynetdicom installs scripts with DCMTK's names, so Python's folders are passed over."""
    found = shutil.which(name, path="/usr/bin:/usr/sbin:/usr/local/bin:/opt/homebrew/bin")
    return found or missing(f"the program {name}")
