"""A fraction and ten phases on the GPU beside the CPU, from generated volumes and the numerical packages alone.

It needs only torch, numba, scipy and scikit-image. The motion and the discrepancy are made up, since no file is read.
"""

import argparse
import datetime
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from dicomnode.dose.accumulation import Accumulation
from dicomnode.dose.course import follow_course
from dicomnode.dose.dvh import Region
from dicomnode.dose.schedule import count_fractions
from dicomnode.dose.variation import Variation
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.motion import phantom
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import Breathing
from dicomnode.motion.continuation import Continuation
from dicomnode.motion.cycle import Cycle, State
from dicomnode.motion.sliding import SlidingMotion
from dicomnode.registration.clues import CLUES
from dicomnode.registration.discrepancy import Discrepancy
from dicomnode.registration.elastic import ElasticRegistration
from dicomnode.registration.images import Reference, Scan

LIMIT_GB = 8
DISCREPANCY = Discrepancy(
    torch.zeros(len(CLUES), 4), torch.tensor([0.0, -2, -3, -1]), torch.tensor([[-9.0], [9]]), torch.tensor(0.3)
)


class Patient:
    def __init__(self, pixel_mm: float) -> None:
        def scanned(half: list[float], slice_mm: float, values: Callable[[torch.Tensor], torch.Tensor]) -> Volume:
            formula = Grid.covering(-np.array(half), np.array(half), max(pixel_mm, 2.5), "")
            grid = Grid.covering(formula.low, formula.high, [pixel_mm, pixel_mm, max(slice_mm, pixel_mm)], "")
            return Volume(values(formula.points()), formula).resampled_to(grid)

        self.ct = scanned([255, 255, 147], 3, phantom.hounsfield)
        self.cbct = scanned([160, 125, 75], 2.5, lambda at: phantom.hounsfield(at - phantom.displacement(at, 2)))
        self.cbct.values.add_(20 * torch.randn(self.cbct.grid.shape, generator=torch.Generator().manual_seed(0)))
        grid = Grid.covering(np.array([-150.0, -110, -120]), np.array([150.0, 110, 120]), 2.5, "")
        self.plan = Volume(phantom.planned_gray(grid.points()), grid)
        organs = phantom.organs(grid.points()).items()
        self.structures = [Structure(name, "").outlining(Volume(depth, grid), 0.0) for name, depth in organs]


def fraction(patient: Patient, device: torch.device) -> np.ndarray:
    """From the images to the DVH bands of the first of five fractions. Returns each ROI's mean dose in Gy."""
    generator, plan = torch.Generator().manual_seed(0), patient.plan.to(device)
    reference, scan = Reference.of(patient.ct.to(device)), Scan.of(patient.cbct.to(device))
    found = ElasticRegistration.of(reference, scan, RigidTransform.identity("", ""), generator)
    posterior = found.draw("hmc", 128, generator).calibrated(found.likely, DISCREPANCY, generator)
    schedule = count_fractions(5, [datetime.date(2026, 1, 5)], 1)
    accumulation = Accumulation(plan, reference.body, schedule, [posterior], [found.field])
    regions = [Region.of(structure, plan) for structure in patient.structures]
    course = follow_course(accumulation, Variation(accumulation, 0.3, generator), regions, [3.0] * len(regions))
    return np.array([outcome.bands["projected"].metric("Dmean")["likely"] for outcome in course.outcomes])


def breathing_of(patient: Patient, device: torch.device) -> Breathing:
    thorax = Thorax.of(ct := patient.ct.to(device))
    x, _, z = thorax.grid.centres_of(thorax.lungs).T
    whole = Continuation(thorax, thorax.lungs)(np.c_[x / 50, np.full_like(x, -2), (z - z.max()) / 12], 15.0)
    return Breathing(ct, thorax, SlidingMotion(thorax.grid, device, whole), State(0.5, 0.5))


def phases(breathing: Breathing) -> np.ndarray:
    """From the motion to ten images, of which none mirrors another. Returns their mean in HU."""
    total = torch.zeros_like(breathing.ct.values)
    for percent in range(0, 100, 10):
        total += breathing.at(Cycle(lag_percent=3).state_at(percent)).image().values
    return total.div_(10).cpu().numpy()


def median_seconds(work: Callable[[], np.ndarray], runs: int) -> tuple[float, np.ndarray]:
    """After one run that loads the kernels. A result on the CPU has waited for the GPU."""
    times = []
    for _ in range(runs + 1):
        start, found = time.perf_counter(), work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--pixel-mm", type=float, default=1.0)
    arguments = parser.parse_args()
    patient, devices = Patient(arguments.pixel_mm), [torch.device("cpu")]
    print(f"A CT of {patient.ct.grid.shape[::-1]}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    if torch.cuda.is_available():
        devices.append(torch.device("cuda"))
        torch.cuda.set_per_process_memory_fraction(min(LIMIT_GB * 1e9 / torch.cuda.mem_get_info()[1], 1.0))
        print(f"{torch.cuda.get_device_name()}, held to {LIMIT_GB} GB")
    else:
        print("There is no CUDA device, so only the CPU is measured.")
    for name, unit, most, prepared in (
        ("A fraction", "Gy", 0.1, lambda device: partial(fraction, patient, device)),
        ("Ten phases", "HU", 20, lambda device: partial(phases, breathing_of(patient, device))),
    ):
        (seconds, on_cpu), *others = (median_seconds(prepared(device), arguments.runs) for device in devices)
        print(f"{name}: CPU {seconds:.2f} s")
        for quicker, on_gpu in others:
            peak_gb, apart = torch.cuda.max_memory_allocated() / 1e9, np.abs(on_gpu - on_cpu).max()
            print(f"{name}: GPU {quicker:.2f} s, ratio {quicker / seconds:.2f}, {peak_gb:.1f} GB")
            print(f"{name}: largest difference {apart:.3f} {unit}")
            if not apart < most:
                raise SystemExit(f"The devices differ by more than {most} {unit}.")
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
