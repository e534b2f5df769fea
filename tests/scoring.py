"""Results against the truth, with pydicom and SimpleITK and none of our own code. The benchmarks use these too."""

import numpy as np
import pydicom
import SimpleITK as sitk
from scipy import ndimage, stats
from skimage.draw import polygon2mask

CBCT_RADIUS_MM, CBCT_HALF_LENGTH_MM = 125.0, 75.0


def objects_in(folder, modality):
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    found = (pydicom.dcmread(file, defer_size=4096) for file in files if pydicom.misc.is_dicom(file))
    return [dataset for dataset in found if dataset.Modality == modality]


def table(path):
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)


def mean_distance(first, second):
    return float(np.linalg.norm(first - second, axis=1).mean())


def in_ellipsoids(found, true, level):
    """The share of true points in the ellipsoids of the rows of a points.csv."""
    error, covariance = found[:, :3] - true, found[:, [3, 4, 5, 4, 6, 7, 5, 7, 8]].reshape(-1, 3, 3)
    return float((np.einsum("ni,nij,nj->n", error, np.linalg.inv(covariance), error) < stats.chi2.ppf(level, 3)).mean())


def ct_image(folder):
    return sitk.DICOMOrient(
        sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)
    )


def gray(dose):
    return dose.pixel_array * float(dose.DoseGridScaling)


def dose_points(dose):
    z, y, x = np.indices(dose.pixel_array.shape)
    offsets = [x * dose.PixelSpacing[1], y * dose.PixelSpacing[0], np.array(dose.GridFrameOffsetVector, float)[z]]
    return np.stack(offsets, axis=-1) + np.array(dose.ImagePositionPatient, float)


def interpolated(values, origin, spacing, points):
    index = (points - np.array(origin, float)) / np.array(spacing, float)
    return ndimage.map_coordinates(values, np.moveaxis(index, -1, 0)[::-1], order=1, mode="nearest")


def matrix_of(entry):
    return np.array(entry.FrameOfReferenceTransformationMatrix, float).reshape(4, 4)


def moved(matrix, points):
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def deformed(registration, points):
    """PS3.3 C.20.3.1.1, for a grid along the patient's axes."""
    (entry,) = registration.DeformableRegistrationSequence
    (grid,) = entry.DeformableRegistrationGridSequence
    assert grid.ImageOrientationPatient == [1, 0, 0, 0, 1, 0]
    vectors = np.frombuffer(grid.VectorGridData, "<f4").reshape(*grid.GridDimensions[::-1], 3)
    shift = [interpolated(vectors[..., k], grid.ImagePositionPatient, grid.GridResolution, points) for k in range(3)]
    before = moved(matrix_of(entry.PreDeformationMatrixRegistrationSequence[0]), points)
    return moved(matrix_of(entry.PostDeformationMatrixRegistrationSequence[0]), before + np.stack(shift, axis=-1))


def couch_matches(course):
    """For each fraction of a simulated course: its name, its CBCT's frame, and the matrix from planning to it."""
    for path in sorted(course.glob("input/fraction_*/reg.dcm")):
        match = pydicom.dcmread(path)
        (entry,) = (e for e in match.RegistrationSequence if e.FrameOfReferenceUID != match.FrameOfReferenceUID)
        to_planning = matrix_of(entry.MatrixRegistrationSequence[0].MatrixSequence[0])
        yield path.parent.name, entry.FrameOfReferenceUID, np.linalg.inv(to_planning)


def point_errors(course, results):
    """For each fraction: the mean error in mm of the couch match alone, and of our deformable REG."""
    ours = {r.DeformableRegistrationSequence[0].SourceFrameOfReferenceUID: r for r in objects_in(results, "REG")}
    points, errors = table(course / "truth/points.csv"), []
    for name, frame, to_cbct in couch_matches(course):
        true = table(course / f"truth/{name}.csv")
        errors.append([mean_distance(p, true) for p in (moved(to_cbct, points), deformed(ours[frame], points))])
    return np.array(errors)


def dose_errors(course, results):
    """Mean absolute error in Gy of the planned and of our dose, within the body and every CBCT's field of view."""
    true, planned = (pydicom.dcmread(course / name) for name in ("truth/dose.dcm", "input/rtdose.dcm"))
    (ours,) = objects_in(results, "RTDOSE")
    points, ct = dose_points(true), ct_image(course / "input/ct")
    assert np.allclose(dose_points(ours), points, atol=1e-3)
    body = np.float32([ndimage.binary_fill_holes(plane > -500) for plane in sitk.GetArrayViewFromImage(ct)])
    judged = interpolated(body, ct.GetOrigin(), ct.GetSpacing(), points) > 0.5
    for _, _, to_cbct in couch_matches(course):
        x, y, z = np.moveaxis(moved(to_cbct, points), -1, 0)
        judged &= (np.hypot(x, y) <= CBCT_RADIUS_MM) & (np.abs(z) <= CBCT_HALF_LENGTH_MM)
    return [float(np.abs(gray(dose) - gray(true))[judged].mean()) for dose in (planned, ours)]


def mean_dose_shifts(summary):
    """Delivered less planned mean dose in Gy, for each ROI that has any part in the dose grid."""
    means = {name: roi["metrics"]["Dmean"] for name, roi in summary["structures"].items() if roi["coverage"]}
    return {name: mean["delivered"] - mean["planned"] for name, mean in means.items()}


def mask(structure_set, name, image):
    """The voxels whose centres are in the one ROI whose name starts so, by the even-odd rule."""
    dataset, inside = pydicom.dcmread(structure_set, force=True), np.zeros(image.GetSize()[::-1], bool)
    (number,) = (roi.ROINumber for roi in dataset.StructureSetROISequence if roi.ROIName.lower().startswith(name))
    (drawn,) = (roi for roi in dataset.ROIContourSequence if roi.ReferencedROINumber == number)
    for contour in drawn.ContourSequence:
        index = (np.reshape(contour.ContourData, (-1, 3)).astype(float) - image.GetOrigin()) / image.GetSpacing()
        if 0 <= (plane := round(index[0, 2])) < len(inside):
            inside[plane] ^= polygon2mask(inside.shape[1:], index[:, 1::-1])
    return inside
