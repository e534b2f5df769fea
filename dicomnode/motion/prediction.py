"""One CT's motion, from either kind of model."""

import numpy as np
import torch

from dicomnode.geometry.distances import distance_to, nearest_in
from dicomnode.geometry.sampling import resample
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.continuation import Continuation
from dicomnode.motion.network import Generator, cube, lung_box, reduced
from dicomnode.motion.population import PopulationModel
from dicomnode.motion.sliding import SlidingMotion

Model = PopulationModel | Generator
PLEURA_MM = 18.0  # labels and network blur the slide at the chest wall, so that is taken from this far inside


def takes_surface(model: Model) -> bool:
    return isinstance(model, Generator) and bool(model.by_surface)


def predict(
    model: Model, ct: Volume, thorax: Thorax, diaphragm_mm: float | None, surface_mm: float | None = None
) -> SlidingMotion:
    """With `diaphragm_mm`, scaled to exactly that excursion. `surface_mm` alone is for a model that takes it."""
    grid = thorax.grid
    if isinstance(model, PopulationModel):
        in_lungs, continuation = model.in_lungs(grid.centres_of(thorax.lungs)), Continuation(thorax, thorax.lungs)
        return SlidingMotion(grid, ct.device, continuation(in_lungs, diaphragm_mm), None, continuation.mobility)

    size, amplitude_mm = int(model.size), surface_mm
    if diaphragm_mm is not None:
        amplitude_mm = diaphragm_mm / float(model.diaphragm_per_surface) if model.by_surface else diaphragm_mm
    assert amplitude_mm is not None
    box = cube(lung_box(thorax), size, grid.frame)
    hu = reduced(ct, size).resampled_to(box).values
    in_box = box.contains(grid.points()).numpy()
    known, deep = in_box & thorax.cavity, in_box & (distance_to(~thorax.cavity, grid.spacing) > PLEURA_MM)
    _, nearest = nearest_in(deep)
    continuation, breaths = Continuation(thorax, known), []
    for share in (1.0, 0.5):
        with torch.no_grad():
            field = resample(model.to(ct.device)(hu, share * amplitude_mm), box, grid).cpu().numpy()
        field[2] = field[2].take(nearest)
        breaths.append(continuation(np.asarray(field[:, known].T), diaphragm_mm and share * diaphragm_mm))
    return SlidingMotion(grid, ct.device, breaths[0], breaths[1], continuation.mobility)
