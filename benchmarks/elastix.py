"""The peer for registration: elastix's default B-spline with mutual information. Writes the field as OUT."""

import argparse
from pathlib import Path

import itk
import numpy as np
import SimpleITK as sitk

from benchmarks.peer_images import in_planning_frame
from benchmarks.running import computing
from tests import scoring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("fixed", "moving", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--grid-mm", type=float, default=20)
    parser.add_argument("--metric", default="AdvancedMattesMutualInformation")
    parser.add_argument("--to-cbct", type=Path, help="a 4 x 4 matrix: MOVING is a simulated CBCT, and this its match")
    arguments = parser.parse_args()
    fixed, moving, masks = scoring.ct_image(arguments.fixed), scoring.ct_image(arguments.moving), {}
    if arguments.to_cbct:
        fixed, moving, seen = in_planning_frame(fixed, moving, np.loadtxt(arguments.to_cbct))
        masks = {"fixed_mask": _as_itk(seen)}

    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(parameters.GetDefaultParameterMap("bspline", 3, arguments.grid_mm))
    parameters.SetParameter("Metric", [arguments.metric, "TransformBendingEnergyPenalty"])
    parameters.SetParameter("WriteResultImage", "false")
    images = _as_itk(fixed), _as_itk(moving)
    idle = itk.ParameterObject.New()  # so that all that it loads on first use is there
    idle.AddParameterMap(idle.GetDefaultParameterMap("bspline", 1, 80.0))
    idle.SetParameter("MaximumNumberOfIterations", "0")
    idle.SetParameter("WriteResultImage", "false")
    itk.elastix_registration_method(*images, parameter_object=idle)
    with computing():
        _, found = itk.elastix_registration_method(*images, parameter_object=parameters, **masks)
    field = itk.transformix_deformation_field(images[1], found, output_directory=str(arguments.out.parent))
    itk.imwrite(field, arguments.out)


def _as_itk(image: sitk.Image) -> itk.Image:
    converted = itk.image_from_array(sitk.GetArrayFromImage(image))
    converted.SetOrigin(image.GetOrigin())
    converted.SetSpacing(image.GetSpacing())
    return converted


if __name__ == "__main__":
    main()
