"""Effective samples per second, for the worst of the ROIs' mean doses: our sampler beside the paper's."""

import time

import numpy as np
import torch

from benchmarks.known_courses import SMOOTH, registration_of
from dicomnode.dicom.collection import Collection
from dicomnode.dicom.header import silence_pydicom
from dicomnode.dicom.inputs import read_inputs
from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dose.bands import Probe
from dicomnode.dose.dvh import Region
from dicomnode.registration.convergence import Convergence
from dicomnode.registration.density import Density

SECONDS = {"hmc": 20, "random-walk": 240}


def main() -> None:
    silence_pydicom()
    known, generator = SMOOTH[0], torch.Generator().manual_seed(0)
    files = [known.folder / "input" / name for name in ("rtstruct.dcm", "rtdose.dcm")]
    collection = Collection(read_inputs(files, known.folder).require_readable())
    dose, found = read_dose(collection.of_kind("RTDOSE")), registration_of(known, 2)
    structures = read_structures(collection.structure_sets()[0], None)
    regions = (Region.of(structure, dose) for structure in structures if structure.is_anatomy and structure.has_volume)
    probes = [Probe.of(region, dose) for region in regions if region.coverage]
    points, mesh = torch.cat([probe.points for probe in probes]), found.likely.mesh
    imaged = found.likely.imaged.sample(points)[:, None]

    def mean_doses(displacements: torch.Tensor) -> np.ndarray:
        moved = points + imaged * mesh.interpolate(mesh.filled(displacements), points)
        return (dose.sample(moved).view(len(moved), len(probes), -1) @ probes[0].shares).numpy()

    rates = {}
    for sampler, seconds in SECONDS.items():
        # The clock runs for the sampler alone, with its warm-up and, for ours, its factoring of the Hessian.
        spent, means, start = 0.0, [], time.perf_counter()
        for displacements in Density.at(found.mode, generator).chains(sampler, generator):
            spent += time.perf_counter() - start
            means.append(mean_doses(displacements))
            if spent > seconds:
                break
            start = time.perf_counter()
        worst = Convergence.of(np.array(means))
        rates[sampler] = worst.effective / spent
        print(f"{sampler}: {worst.effective:.0f} effective samples in {spent:.0f} s, R-hat {worst.rhat:.2f}")
    print(f"Ratio of effective samples per second: {rates['hmc'] / rates['random-walk']:.0f}")


if __name__ == "__main__":
    main()
