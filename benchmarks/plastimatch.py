"""plastimatch as a peer: registering as elastix does, and warping by a given field."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.peer_images import in_planning_frame
from benchmarks.running import Cost, timed
from tests import scoring
from tests.real_data import program

# Mutual information on the same images, at three levels that end with whole voxels and a 20 mm grid.
STAGES = ((80, "4 4 2"), (40, "2 2 1"), (20, "1 1 1"))


def register(ct: Path, cbct: Path, to_cbct: np.ndarray, out: Path) -> Cost:
    """Writes the field as `out`."""
    images = in_planning_frame(scoring.ct_image(ct), scoring.ct_image(cbct), to_cbct)
    lines, commands, log = ["[GLOBAL]"], out.with_name("commands.txt"), out.with_name("plastimatch.log")
    for name, image in zip(("fixed", "moving", "fixed_roi"), images, strict=True):
        sitk.WriteImage(image, path := out.with_name(f"{name}.mha"))
        lines.append(f"{name}={path}")
    lines += [f"vf_out={out}", f"logfile={log}"]
    lines += [f"[STAGE]\nxform=bspline\nmetric=mi\ngrid_spac={mm} {mm} {mm}\nres={steps}" for mm, steps in STAGES]
    commands.write_text("\n".join(lines) + "\n")
    cost = timed(program("plastimatch"), "register", commands)
    return replace(cost, computing=float(re.search(r"^Run:\s*(\S+)", log.read_text(), re.MULTILINE)[1]))


def warp_ten_times(ct: Path, scratch: Path) -> Cost:
    """DICOM to DICOM. It does not wait for the disk."""
    image = scoring.ct_image(ct)
    field = sitk.GetImageFromArray(np.full((*image.GetSize()[::-1], 3), 1.3, np.float32), isVector=True)
    field.CopyInformation(image)
    sitk.WriteImage(field, scratch / "field.mha")
    warp = program("plastimatch"), "warp", "--input", ct, "--xf", scratch / "field.mha", "--output-dicom"
    costs = [timed(*warp, scratch / f"warped_{phase}") for phase in range(10)]
    return Cost(sum(cost.seconds for cost in costs), max(cost.gigabytes for cost in costs))
