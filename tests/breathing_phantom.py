"""The phantom breathing by a formula that is not the motion model's, with its true dose. Benchmarks use it too."""

import datetime
from dataclasses import dataclass

import numpy as np
from pydicom import uid
from scipy.special import expit

from dicomnode.motion.phantom import TUMOUR_CENTRE, TUMOUR_RADIUS_MM
from tests import builders
from tests.test_synthesis import thorax_hu

HEIGHTS, PRESCRIPTION_GY = np.arange(-148, 129, 4), 60.0


def states(count):
    """At even times of a sinusoid: 0 is end-exhale, and 1 end-inhale."""
    return np.cos(np.pi * (np.arange(count) + 0.5) / count / 2) ** 2


def breath(points, depth_mm):
    """Inside the ribs and before the spine, the lungs' base sinks by the depth and their apex not at all."""
    x, y, z = np.moveaxis(points, -1, 0)
    inside = expit(40 * (1 - np.hypot(x / 119, y / 82))) * expit(4 * (np.hypot(x / 24, (y - 60) / 36) - 1) * 3)
    descent = depth_mm * inside * ((110 - z) / 170).clip(0, 1)
    return np.stack([0 * x, -0.1 * descent, -descent], axis=-1)


def origin(positions, state, depth_mm):
    """The mid-position of the tissue that is there in that state."""
    found = positions
    for _ in range(5):
        found = positions - (state - 0.5) * breath(found, depth_mm)
    return found


def image(shown, depth_mm, shift=(0, 0, 0)):
    """The mean over those states, of a patient who lies shifted."""

    def hounsfield(*position):
        at = np.stack(position, axis=-1) - shift
        return np.mean([thorax_hu(*np.moveaxis(origin(at, state, depth_mm), -1, 0)) for state in shown], axis=0)

    return hounsfield


def scan(folder, shown, depth_mm, label, heights=HEIGHTS, pixel_mm=4, **attributes):
    size = round(256 / pixel_mm), round(336 / pixel_mm)
    own = {"size": size, "spacing": (pixel_mm, pixel_mm), "SeriesDescription": label}
    return builders.ct(folder, image(shown, depth_mm), heights, **own | attributes)


def ball(centre, radius_mm=TUMOUR_RADIUS_MM, heights=HEIGHTS):
    near = [z for z in heights if abs(z - centre[2]) < radius_mm - 0.5]
    circles = (builders.circle(np.sqrt(radius_mm**2 - (z - centre[2]) ** 2), centre[:2]) for z in near)
    return [np.c_[circle, np.full(len(circle), z)] for circle, z in zip(circles, near, strict=True)]


def tumour_at(state, depth_mm):
    return TUMOUR_CENTRE + (state - 0.5) * breath(np.array(TUMOUR_CENTRE), depth_mm)


def add_swinging_limb(folder, depth_mm, heights=range(-30, 31, 3), still_at=0.5, noise_hu=0):
    """Six phases of the builders' limb, which sinks as a whole. In one state it lies where they put it."""
    rng = np.random.default_rng(0)
    for percent in (0, 17, 33, 50, 67, 83):
        sunk = depth_mm * (np.cos(np.pi * round(percent * 0.06) / 6) ** 2 - still_at)
        own = {"size": (48, 48), "spacing": (2, 2), "SeriesDescription": f"{percent}%"}

        def hounsfield(x, y, z, mm=sunk):
            return builders.limb(x, y, z + mm) + rng.normal(0, noise_hu, x.shape)

        builders.ct(folder / str(percent), hounsfield, heights, **own)


@dataclass
class BreathingCourse:
    """One CBCT for each fraction. `state` is the static planning CT's, or None for an average."""

    depth_mm: float
    state: float | None
    shifts_mm: np.ndarray  # of each day, after the couch match
    ratios: np.ndarray  # of each day's depth

    @classmethod
    def drawn(cls, depth_mm, state, fractions, seed):
        rng = np.random.default_rng(seed)
        return cls(depth_mm, state, rng.normal(0, 1.5, (fractions, 3)), np.exp(rng.normal(0, 0.2, fractions)))

    @property
    def centre(self):
        return tumour_at(0.5 if self.state is None else self.state, self.depth_mm)

    def gray(self, x, y, z):
        """Aimed at the tumour as it was drawn, with too little margin for its motion."""
        radius = np.linalg.norm(np.stack([x, y, z], axis=-1) - self.centre, axis=-1)
        return PRESCRIPTION_GY * (0.1 + 0.9 * expit((TUMOUR_RADIUS_MM + 8 - radius) / 2.5))

    def write(self, folder, **patient):
        ct = self.write_planning(folder, len(self.ratios), **patient)
        for day, (shift, ratio) in enumerate(zip(self.shifts_mm, self.ratios, strict=True)):
            self._write_cbct(folder / f"day_{day}", ct, day, shift, ratio, patient)

    def write_planning(self, folder, fractions, **patient):
        shown, label = (states(6), "Thorax AVG") if self.state is None else ([self.state], "Thorax")
        ct = scan(folder / "ct", shown, self.depth_mm, label, **patient)
        rois = [("GTV", ball(self.centre))]
        structures = builders.structure_set(folder / "rtstruct.dcm", rois, ct, {"GTV": "GTV"}, **patient)
        plan = builders.plan(folder / "rtplan.dcm", structures, fractions, **patient)
        grid = {"size": (70, 100), "spacing": (2.5, 2.5)}
        builders.dose(folder / "rtdose.dcm", self.gray, np.arange(-75, 46, 2.5), plan, **grid | patient)
        return ct

    def _write_cbct(self, folder, ct, day, shift, ratio, patient):
        to_planning, rng = np.eye(4), np.random.default_rng(day)
        to_planning[:3, 3] = np.add(TUMOUR_CENTRE, [20, -5, 0])
        blurred = image(states(6), ratio * self.depth_mm, shift - to_planning[:3, 3])

        def seen(x, y, z):
            hu = 0.9 * (blurred(x, y, z) + 1000) - 1000 + rng.normal(0, 20, x.shape)
            return np.where(np.hypot(x, y) < 90, hu.clip(-1000), -1024)

        own = {"FrameOfReferenceUID": uid.generate_uid(), "ManufacturerModelName": "Patient Verification"}
        own |= {"SeriesDate": f"{builders.MONDAY + datetime.timedelta(day):%Y%m%d}", "SeriesTime": "080000"}
        slices = builders.ct(folder / "cbct", seen, range(-54, 55, 3), size=(62, 62), spacing=(3, 3), **patient | own)
        builders.registration(folder / "reg.dcm", ct, slices, to_planning, **patient)

    def truth(self):
        """The dose of the tissue in the drawn GTV."""
        points = np.random.default_rng(0).uniform(-TUMOUR_RADIUS_MM, TUMOUR_RADIUS_MM, (40_000, 3))
        points = points[np.linalg.norm(points, axis=1) < TUMOUR_RADIUS_MM] + self.centre
        points = points if self.state is None else origin(points, self.state, self.depth_mm)
        doses = [
            self.gray(*(points + shift + (state - 0.5) * breath(points, ratio * self.depth_mm)).T)
            for shift, ratio in zip(self.shifts_mm, self.ratios, strict=True)
            for state in states(24)
        ]
        total = np.mean(doses, axis=0)
        return {"Dmean": total.mean(), "D95%": np.percentile(total, 5)}
