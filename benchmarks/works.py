"""Pieces of our work, timed as the peers' are: with the libraries loaded, by first doing the same on a small input."""

import sys
import tempfile
from pathlib import Path

from benchmarks.running import computing
from dicomnode.pipelines.process import tune_for_computing


def register(method: str, fixed: str, moving: str, points: str, out: str) -> None:
    """From both images in memory to the deformation, with all masks and checks. Writes where the points go."""
    import numpy as np
    import torch

    from dicomnode.pipelines.alignment import positioned
    from dicomnode.pipelines.register import Side, start_of
    from dicomnode.pipelines.tv_alignment import TvAlignment
    from dicomnode.registration.elastic import ElasticRegistration
    from dicomnode.registration.images import Reference

    sides = [Side.read(Path(path), "", Path()) for path in (fixed, moving)]
    to_scan, images = start_of(*sides)[0], [side.image for side in sides]
    small = [image.coarsened(max(4.0, 2 * image.grid.spacing[0])) for image in images]
    for (ct, other), mesh_mm in ((small, 30.0), (images, None)):
        with computing():
            reference = Reference.of(ct)
            if method == "tv":
                field = TvAlignment.of(reference, other, to_scan).field
            else:
                generator = torch.Generator().manual_seed(0)
                found = ElasticRegistration.of(reference, *positioned(reference, other, to_scan), generator, mesh_mm)
    starts = torch.tensor(np.loadtxt(points, delimiter=",", skiprows=1)[:, :3]).float()
    np.save(out, (to_scan(field(starts)) if method == "tv" else found.likely.locate(starts)[0]).numpy())


def accumulate(out: str, *inputs: str) -> None:
    """From the files to the result folder, on the disk."""
    from dicomnode import api
    from tests.builders import Course

    with tempfile.TemporaryDirectory() as small:
        (course := Course(Path(small, "input"))).add_cbct()
        for given, folder, mesh_mm in ((course.folder, Path(small, "out"), 16), (inputs, out, None)):
            with computing():
                api.accumulate(given, folder, device="cpu", mesh_mm=mesh_mm)


def dvh(*inputs: str) -> None:
    """From the files to every ROI's metrics."""
    from dicomnode import api
    from tests.builders import Course

    with tempfile.TemporaryDirectory() as small:
        for given in (Course(Path(small)).folder, inputs):
            with computing():
                api.dvh(given, device="cpu")


if __name__ == "__main__":
    tune_for_computing()
    {"register": register, "accumulate": accumulate, "dvh": dvh}[sys.argv[1]](*sys.argv[2:])
