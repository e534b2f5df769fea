"""The `inspect` command."""

from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_notes, print_table
from dicomnode.dicom.collection import Collection
from dicomnode.dicom.inputs import read_inputs
from dicomnode.pipelines import inspection
from dicomnode.pipelines.settings import Settings


def inspect(inputs: options.Inputs, json: options.Json = False, cbct_source: options.CbctSource = None) -> None:
    """Say what is here, how it links, what would run, and what is missing.

    Example: dicomnode inspect export.zip
    """
    with options.scratch_folder() as scratch:
        files = read_inputs(inputs, scratch)
        if all(header.damage for header in files.headers):
            files.require_readable()
        found = inspection.inspect(files, Collection(files.headers, cbct_source or ()), Settings())
    if json:
        print_json(found)
        return
    objects = [[row["kind"], row["patient_id"], row["label"], row["about"]] for row in found["objects"]]
    print_table(["Kind", "Patient ID", "Label", "About"], objects)
    if found["cases"]:
        print_table(["Pipeline", "Of", "State", "Reason"], [list(case.values()) for case in found["cases"]])
    print_notes(f"{entry['file']} cannot be read: {entry['reason']}." for entry in found["unreadable"])
    print_notes(f"{name} is not a DICOM object, and is passed over." for name in found["not_dicom"])
