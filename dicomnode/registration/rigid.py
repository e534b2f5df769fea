"""A rigid match, for a scan that comes without one."""

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.similarity import Likelihood

SEARCH_MM = 6.0


def match_rigidly(reference: Reference, scan: Scan) -> RigidTransform:
    """From the planning frame to the scan's: a search over all shifts, then Gauss-Newton in six degrees."""
    to_scan = _best_shift(reference, scan)
    for spacing_mm, blur_mm in ((4.0, 3.0), (3.0, 1.5)):
        low, high = to_scan.inverse().box(*scan.view.grid.box_of(scan.view.numpy() > 0))
        grid = Grid.covering(low, high, spacing_mm, to_scan.from_frame)
        to_scan = _refine(Likelihood(reference, scan, to_scan, grid, blur_mm)).then(to_scan)
    return to_scan


def _best_shift(reference: Reference, scan: Scan) -> RigidTransform:
    from skimage.registration import phase_cross_correlation

    fixed, moving = reference.image.coarsened(SEARCH_MM), scan.image.coarsened(SEARCH_MM)
    seen, whole = (
        scan.view_depth.resampled_to(moving.grid).numpy() > SEARCH_MM,
        np.ones(fixed.grid.shape, bool),
    )
    if not seen.any():
        raise Refusal("The scan's field of view is too small to be matched. Send its REG.")
    # Equal sizes, because scikit-image gives the shift between the centres of unequal arrays.
    shape = np.maximum(fixed.grid.shape, moving.grid.shape)
    arrays = _detail(fixed.numpy(), whole), _detail(moving.numpy(), seen), whole, seen
    a, b, a_mask, b_mask = (np.pad(v, [(0, n) for n in shape - v.shape]) for v in arrays)
    shift, _, _ = phase_cross_correlation(a, b, reference_mask=a_mask, moving_mask=b_mask, overlap_ratio=0.5)
    matrix = np.eye(4)
    matrix[:3, 3] = moving.grid.low - fixed.grid.low - shift[::-1] * SEARCH_MM
    return RigidTransform(matrix, fixed.grid.frame, moving.grid.frame)


def _detail(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Without shading, and compressed so that gas and metal do not outvote the soft tissue."""
    weight = ndimage.gaussian_filter(np.float32(mask), 2.0) + 1e-6
    for _ in range(2):
        values = (values - ndimage.gaussian_filter(values * mask, 2.0) / weight) * mask
    return np.tanh(values / 100)


def _refine(likelihood: Likelihood) -> RigidTransform:
    grid = likelihood.grid
    points, centre = likelihood.points.T, (grid.low + grid.high) / 2
    arms = (points - points.new_tensor(centre)).T
    motion = RigidTransform.identity(grid.frame, grid.frame)
    for _ in range(25):
        likelihood.adapt((motion(points) - points).T.contiguous())
        force, slope = (
            torch.cat([part, torch.linalg.cross(arms, part, dim=0)]).double().T for part in likelihood.linearised()
        )
        step = -np.linalg.lstsq((slope.T @ slope).cpu().numpy(), force.sum(0).cpu().numpy())[0]
        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_rotvec(step[3:]).as_matrix()
        matrix[:3, 3] = step[:3] + centre - matrix[:3, :3] @ centre
        motion = motion.then(RigidTransform(matrix, grid.frame, grid.frame))
        if np.linalg.norm(step[:3]) + 100 * np.linalg.norm(step[3:]) < 0.02:
            break
    return motion
