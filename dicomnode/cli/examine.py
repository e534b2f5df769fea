"""The `inspect` command."""

from dicomnode.api import scratch_folder
from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_notes, print_table
from dicomnode.dicom.collection import Collection
from dicomnode.dicom.inputs import read_inputs
from dicomnode.pipelines.settings import Settings


def inspect(inputs: options.Inputs, json: options.Json = False, cbct_source: options.CbctSource = None) -> None:
    """Say what is here, how it links, what would run, and what is missing.

    Example: dicomnode inspect export.zip
    """
    from dicomnode.pipelines import inspection

    with scratch_folder() as scratch:
        files = read_inputs(inputs, scratch)
        if all(header.damage and not inspection.only_lacks_attributes(header) for header in files.headers):
            files.require_readable()
        found = inspection.inspect(files, Collection(files.headers, cbct_source or ()), Settings())
    if json:
        print_json(found)
        return
    objects = [[r["kind"], r["patient_id"], r["label"], r["about"], _short(r["files"])] for r in found["objects"]]
    print_table(["Kind", "Patient ID", "Label", "About", "Files"], objects)
    if found["cases"]:
        print_table(["Pipeline", "Of", "State", "Reason"], [list(case.values()) for case in found["cases"]])
    print_notes(f"{e['file']} cannot be read: {e['reason']}. {e['remedy']}".strip() for e in found["unreadable"])
    print_notes(f"{name} is {what or 'not a DICOM object'}. It is passed over." for name, what in files.strays.items())


def _short(files: list[str]) -> str:
    """The first one's folder and name, which for a zip's member are those inside the zip."""
    first = "/".join(files[0].partition(" in ")[0].split("/")[-2:])
    first = first if len(first) <= 40 else f"{first[:22]}...{first[-15:]}"
    return f"{first} and {len(files) - 1} more" if files[1:] else first
