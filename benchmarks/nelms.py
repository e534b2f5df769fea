"""Our DVH metrics beside the exact ones of Nelms et al., Med Phys 42:4435 (2015)."""

import csv
from pathlib import Path

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.dose_pairs import Choice, link_pair
from dicomnode.dicom.inputs import read_inputs
from dicomnode.pipelines.dvh import histograms
from dicomnode.pipelines.settings import Settings

COLUMNS = {"Dmean_gy": "Dmean", "D0.03cc_gy": "D0.03cc"} | {f"D{share}_gy": f"D{share}%" for share in (99, 95, 5, 1)}


def relative_errors(folder: Path, every: int = 1) -> dict[str, list[float]]:
    errors: dict[str, list[float]] = {column: [] for column in ("volume_cc", *COLUMNS)}
    for row in list(csv.DictReader((folder / "analytic.csv").read_text().splitlines()))[::every]:
        files = [folder / "structures" / row["structure"], folder / "doses" / row["dose"]]
        collection = Collection(read_inputs(files, folder).require_readable())
        found = histograms(collection, link_pair(collection, Choice()), Settings()).summary
        (roi,) = found["structures"].values()
        ours = {"volume_cc": roi["volume_cc"]} | {column: roi["metrics"][name] for column, name in COLUMNS.items()}
        for column, value in ours.items():
            errors[column].append(abs(value / float(row[column]) - 1))
    return errors
