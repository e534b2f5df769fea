"""A planning CT and a simulated CBCT as the peers for registration need them."""

import numpy as np
import SimpleITK as sitk

from tests import scoring


def in_planning_frame(ct: sitk.Image, cbct: sitk.Image, to_cbct: np.ndarray) -> list[sitk.Image]:
    """Both images and the field of view, with 1.5 mm pixels around the CBCT."""
    match = sitk.AffineTransform(to_cbct[:3, :3].ravel().tolist(), to_cbct[:3, 3].tolist())
    half, spacing = np.array([130, 130, scoring.CBCT_HALF_LENGTH_MM]), np.array([1.5, 1.5, 2.5])
    box = sitk.Image((2 * half / spacing).astype(int).tolist(), sitk.sitkFloat32)
    box.SetOrigin((np.linalg.inv(to_cbct)[:3, 3] - half).tolist())
    box.SetSpacing(spacing.tolist())
    ct, cbct = (
        sitk.Resample(image, box, t, sitk.sitkLinear, -1000) for image, t in ((ct, sitk.Transform()), (cbct, match))
    )
    y, x = np.meshgrid(*(np.arange(n) * 1.5 - 130 for n in box.GetSize()[:2]), indexing="ij")
    seen = sitk.GetImageFromArray(np.uint8([np.hypot(x, y) < scoring.CBCT_RADIUS_MM - 10] * box.GetDepth()))
    seen.CopyInformation(box)
    return [ct, cbct, seen]
