"""The commands that print what they find."""

from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_notes, print_table, progress_bar
from dicomnode.dicom.collection import Collection
from dicomnode.dicom.inputs import read_inputs
from dicomnode.pipelines import inspection
from dicomnode.pipelines.settings import Settings

SHOWN = ("Dmean", "Dmin", "Dmax", "D98%", "D95%", "D50%", "D2%", "D0.03cc")


def dvh(
    inputs: options.Inputs,
    json: options.Json = False,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Print DVH metrics, in gray, for a structure set and a dose.

    Example: dicomnode dvh rtstruct.dcm rtdose.dcm --json
    """
    from dicomnode.pipelines.dvh import dvh_metrics

    with options.scratch_folder() as scratch, progress_bar() as progress:
        collection = Collection(read_inputs(inputs, scratch).require_readable())
        found = dvh_metrics(collection, Settings.checked(device=device, seed=seed), progress)
    if json:
        print_json(found)
        return
    rows = [
        [name, roi["volume_cc"], roi["coverage"], *(roi["metrics"][metric] for metric in SHOWN)]
        for name, roi in found["structures"].items()
    ]
    print_table(["ROI", "cc", "Coverage", *SHOWN], rows)
    print_notes(found["notes"])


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
