"""Time and memory at about ten times the usual input. Each is run once."""

import copy
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from benchmarks import adding
from benchmarks.running import Cost, dicomnode, scratch_folder
from tests.builders import Course
from tests.real_data import simulated_course, unpacked

TIMES = 11  # of 28 ROIs


def finer_slices(source: Path, folder: Path) -> int:
    """Ten for each step, interpolated linearly."""
    images = sorted(map(pydicom.dcmread, source.iterdir()), key=lambda image: float(image.ImagePositionPatient[2]))
    ours, count = copy.deepcopy(images[0]), 10 * (len(images) - 1) + 1
    for number in range(count):
        below, share = min(number // 10, len(images) - 2), number / 10 - min(number // 10, len(images) - 2)
        pair = images[below : below + 2]
        z = np.dot([1 - share, share], [float(image.ImagePositionPatient[2]) for image in pair])
        pixels = (1 - share) * pair[0].pixel_array + share * pair[1].pixel_array
        ours.ImagePositionPatient[2], ours.InstanceNumber, ours.SOPInstanceUID = (
            f"{z:.3f}",
            number + 1,
            uid.generate_uid(),
        )
        ours.PixelData = pixels.round().astype(pair[0].pixel_array.dtype).tobytes()
        ours.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    return count


def more_rois(source: Path, to: Path) -> int:
    dataset = pydicom.dcmread(source)
    for keyword in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
        originals, number = list(dataset[keyword]), "ROINumber" if keyword.startswith("Str") else "ReferencedROINumber"
        for repeat in range(1, TIMES):
            for entry in map(copy.deepcopy, originals):
                entry[number].value += 1000 * repeat
                dataset[keyword].value.append(entry)
    dataset.save_as(to)
    return len(dataset.StructureSetROISequence)


def pairs() -> Iterator[tuple[str, int, Cost, int, Cost]]:
    ct, course = unpacked("lung") / "ct", simulated_course() / "input"
    with scratch_folder() as scratch:
        (scratch / "ct").mkdir()
        count = finer_slices(ct, scratch / "ct")
        usual, large = (
            dicomnode("synthesize", path, "--device", "cpu", "--out", scratch / name)
            for path, name in ((ct, "usual"), (scratch / "ct", "large"))
        )
    yield "`synthesize`, slices", len(list(ct.iterdir())), usual, count, large
    with scratch_folder() as scratch:
        count = more_rois(course / "rtstruct.dcm", scratch / "rois.dcm")
        usual, large = (
            dicomnode("dvh", path, course / "rtdose.dcm", "--device", "cpu")
            for path in (course / "rtstruct.dcm", scratch / "rois.dcm")
        )
    yield "`dvh`, ROIs", count // TIMES, usual, count, large
    shutil.rmtree(adding.STORE.folder, ignore_errors=True)
    with scratch_folder() as first, scratch_folder() as second:
        yield "A course at once, CBCTs", 4, adding.job(4, first), 35, adding.job(35, second, adding.STORE.folder)


def compile_kernels() -> None:
    """Or the first to be timed would pay for that."""
    with scratch_folder() as scratch:
        dicomnode("synthesize", unpacked("lung"), "--phases", 2, "--device", "cpu", "--out", scratch / "4dct")
        (course := Course(scratch / "course")).add_cbct()
        dicomnode("accumulate", course.folder, "--device", "cpu", "--out", scratch / "dose")


def main() -> None:
    compile_kernels()
    print("| Work | Usual | Large | Input ratio | Time ratio | Memory ratio |\n" + "| --- " * 6 + "|")
    for work, few, usual, many, large in pairs():
        costs = (f"{n}: {cost.seconds:.1f} s, {cost.gigabytes:.1f} GB" for n, cost in ((few, usual), (many, large)))
        ratios = (
            f"{ratio:.1f}" for ratio in (many / few, large.seconds / usual.seconds, large.gigabytes / usual.gigabytes)
        )
        print("|", " | ".join([work, *costs, *ratios]), "|", flush=True)


if __name__ == "__main__":
    main()
