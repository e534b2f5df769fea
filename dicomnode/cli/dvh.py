"""The `dvh` command."""

from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_notes, print_table, progress_bar
from dicomnode.dicom.collection import Collection
from dicomnode.dicom.inputs import read_inputs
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
