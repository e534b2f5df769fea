"""Deformations that are not smooth bumps. Each yields one `Day` for each of two fractions.

Positions in mm (joints, spine, node) were read off the three public CTs, and hold for those alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.hard_anatomy import STEP_MM, Patient, Warp, distance_to, flow, inward, swelling
from tests.scoring import moved

# (y, z), from the disc below T1 up to the base of the skull.
NECK_JOINTS = [(108, 136), (103, 155), (100, 173), (99, 190), (98, 207), (97, 225), (95, 243), (95, 283)]
JAW_HINGE = (72, 295)
NODE = (-36, 76, 222)
CHEST = {
    "wall_mm": 28,
    "flank_mm": 70,
    "rib_hu": 130,
    "spine_x": 7,
    "spine_y": {-1130: 140, -1060: 155, -947: 163, -860: 142},
}
ABDOMEN = {
    "wall_mm": 32,
    "flank_mm": 125,
    "rib_hu": 250,
    "spine_x": 3,
    "spine_y": {260: 118, 300: 123, 340: 130, 400: 140, 480: 145},
}


class Day(NamedTuple):
    warp: Warp
    ct: np.ndarray  # Before the warp: the patient's own, unless gas was painted in or out.


def rigid(degrees: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The 4 x 4 matrix of a rotation vector about a point."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    matrix[:3, 3] = centre - matrix[:3, :3] @ centre
    return matrix


def random_vector(rng: Generator, length: float) -> np.ndarray:
    vector = rng.normal(size=3)
    return length * vector / np.linalg.norm(vector)


def _following(patient: Patient, pieces: list[tuple[np.ndarray, np.ndarray]]) -> Warp:
    """Each mask moves by its matrix, and the tissue between them is stretched like a membrane."""
    pinned, exact = np.zeros(patient.depth.shape, bool), np.zeros(patient.grid.shape)
    for mask, matrix in pieces:
        index = np.rint((moved(matrix, patient.grid[mask]) - patient.origin) / STEP_MM).astype(int)[:, ::-1]
        at = tuple(index.clip(0, np.array(mask.shape) - 1).T)
        pinned[at], exact[at] = True, moved(np.linalg.inv(matrix), patient.grid[at]) - patient.grid[at]
    pull = exact[tuple(ndimage.distance_transform_edt(~pinned, return_distances=False, return_indices=True))]
    for sigma in (4, 3, 2, 1.5, 1, 1, 0.7):
        pull = np.where(pinned[..., None], exact, ndimage.gaussian_filter(pull, (sigma, sigma, sigma, 0)))
    return Warp(patient, pull)


def head_neck_spine(patient: Patient, rng: Generator) -> Iterator[Day]:
    """The neck flexes by 4.5 degrees, then extends by 3, shared unevenly among its joints.

    Vertebrae, skull and jaw are rigid, the jaw opens by 2 and 1.5 degrees, and soft tissue follows.
    """
    _, y, z = np.moveaxis(patient.grid, -1, 0)
    bone = ndimage.binary_dilation(patient.bone)
    jaw = ndimage.binary_dilation(patient.roi("mandible"))
    throat = (y < 82) & (z > 145) & (z < 255)
    level = np.digitize(z + 0.3 * (y - 100).clip(0, 40), [height for _, height in NECK_JOINTS])
    level[(y < 82) & (z >= 255)] = len(NECK_JOINTS)
    for flexion, opening in ((4.5, 2.0), (-3.0, 1.5)):
        chain = [np.eye(4)]
        for joint, share in zip(NECK_JOINTS, rng.dirichlet([3] * len(NECK_JOINTS)), strict=True):
            chain.append(chain[-1] @ rigid(np.r_[flexion * share, rng.normal(0, 0.2, 2)], np.r_[0, joint]))
        chain = [np.linalg.inv(chain[2]) @ matrix for matrix in chain]  # The couch match was on the lower neck.
        pieces = [(bone & ~jaw & ~throat & (level == n), matrix) for n, matrix in enumerate(chain)]
        pieces.append((jaw, chain[-1] @ rigid(np.r_[opening, 0, 0], np.r_[0, JAW_HINGE])))
        yield Day(_following(patient, pieces), patient.ct)


def head_neck_shrink(patient: Patient, rng: Generator) -> Iterator[Day]:
    """A ball of 30 mm in the right neck, standing for a node, loses a third to a half of its volume.

    Weight loss draws the skin in by about 3.5 and 5 mm, less where it lies on bone. Bone stays.
    """
    free = ndimage.gaussian_filter(((distance_to(patient.bone) - STEP_MM) / 9).clip(0, 1), 0.6) * ~patient.bone
    node = np.linalg.norm(patient.grid - NODE, axis=-1) < 15
    thinning = inward(ndimage.gaussian_filter(patient.depth, 2)) * np.exp(-patient.depth.clip(0) / 20)[..., None]
    uneven = 1 + 0.15 * np.sin(patient.grid @ random_vector(rng, 0.04))[..., None]
    for skin_mm, kept in ((4.3, 0.68), (6.0, 0.52)):
        velocity = skin_mm * uneven * thinning + swelling(np.log(kept) * node)
        yield Day(flow(patient, free[..., None] * velocity), patient.ct)


def lung_sliding(patient: Patient, rng: Generator) -> Iterator[Day]:
    """A deeper breath: the domes descend by about 14 and 9 mm, the apices not at all, the back more than the front.

    Ribs, spine and chest wall stay, so the displacement jumps at the pleura.
    """
    cavity = patient.cavity(**CHEST)
    x, y, z = np.moveaxis(patient.grid, -1, 0)
    for dome_mm in (14, 9):
        share = np.interp(z, [-1020, -870], [1, 0]) * np.interp(y, [0, 130], [0.55, 1])
        share *= 1 + rng.uniform(-0.1, 0.1) * np.tanh(x / 50)
        yield Day(flow(patient, dome_mm * share[..., None] * [0, -0.12, -1], cavity), patient.ct)


def lung_shrink(patient: Patient, rng: Generator) -> Iterator[Day]:
    """The tumour loses about 30 and 45% of its volume, drawing the lung in, and its baseline shifts by 3.5 and 5 mm.

    The chest wall stays.
    """
    cavity, tumour = patient.cavity(**CHEST), patient.roi("tumor_c40")
    near = np.exp(-((distance_to(tumour) / 40) ** 2))[..., None]
    for kept, shift_mm in ((0.62, 3.5), (0.46, 5.0)):
        direction = np.r_[0, 0, 1] + random_vector(rng, 0.6)
        velocity = swelling(np.log(kept) * tumour) + near * shift_mm * direction / np.linalg.norm(direction)
        yield Day(flow(patient, velocity, cavity), patient.ct)


def pancreas_gas(patient: Patient, rng: Generator) -> Iterator[Day]:
    """Most gas pockets collapse and fill with fluid, and six new ones a day push their neighbours aside.

    The stomach fills by about 40 and 15%. The wall stays.
    """
    cavity, stomach = patient.cavity(**ABDOMEN), patient.roi("stomach")
    lungs = distance_to(patient.roi("lung_l") | patient.roi("lung_r")) < 10
    pockets, count = ndimage.label((patient.hounsfield < -250) & (cavity > -6) & ~lungs)
    sites = patient.grid[(patient.roi("bowel") | stomach) & (cavity > 15) & (patient.grid[..., 2] > 275)]
    for filling in (0.5, 0.25):
        gone, came = np.r_[False, rng.random(count) < 0.7][pockets], np.zeros(cavity.shape)
        for site in rng.choice(sites, 6):
            axes = Rotation.random(random_state=rng).as_matrix() / rng.uniform([6, 6, 10], [10, 10, 20])
            came = np.maximum(came, (3 - 2.5 * np.linalg.norm((patient.grid - site) @ axes, axis=-1)).clip(0, 1))
        emptied = (2 * patient.like_ct(ndimage.binary_dilation(gone))).clip(0, 1)
        ct = patient.ct + emptied * (10 - patient.ct).clip(0)
        ct += patient.like_ct(came) * (-1000 - ct)
        yield Day(flow(patient, swelling(filling * stomach + 1.2 * came - 1.0 * gone), cavity), ct)


def pancreas_sliding(patient: Patient, rng: Generator) -> Iterator[Day]:
    """The organs slide down by about 9 mm, then up by 6, against a still wall and spine.

    Ten loops of bowel a day each shift by a further 4 to 8 mm and turn by 15 degrees.
    """
    cavity = patient.cavity(**ABDOMEN)
    sites = patient.grid[patient.roi("bowel") & (cavity > 10) & (patient.grid[..., 2] > 270)]
    for slide_mm in (-9, 6):
        velocity = np.zeros(patient.grid.shape) + slide_mm * np.r_[rng.normal(0, 0.15, 2), 1]
        loops, cover = np.zeros(patient.grid.shape), np.zeros(cavity.shape)
        for site in rng.choice(sites, 10):
            offset = patient.grid - site
            inside = np.exp(-((np.linalg.norm(offset, axis=-1) / rng.uniform(14, 22)) ** 4))
            own = random_vector(rng, rng.uniform(4, 8)) + np.cross(random_vector(rng, np.radians(15)), offset)
            loops, cover = loops + inside[..., None] * own, cover + inside
        yield Day(flow(patient, velocity + loops / cover.clip(1)[..., None], cavity), patient.ct)
