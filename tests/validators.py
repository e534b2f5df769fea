"""dciodvfy, from dicom3tools."""

import subprocess

from tests.real_data import program


def _errors(path):
    printed = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, errors="replace", check=False)
    assert printed.returncode in (0, 1), printed.stderr
    return {line for line in printed.stderr.splitlines() if "Error" in line}


def our_errors(path, source):
    """Less the invalid values that the source has too, since patient and study attributes are copied as they are."""
    inherited = {line for line in _errors(source) if "invalid" in line.lower()}
    return sorted(_errors(path) - inherited)
