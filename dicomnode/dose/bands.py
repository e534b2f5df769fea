"""DVH bands and metric intervals: a DVH for each sampled course, then percentiles across them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dicomnode.dose.dvh import Dvh, Region
from dicomnode.geometry.volume import Volume

PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True, eq=False)
class Band:
    region: Region
    planned: Dvh
    delivered: Dvh
    samples: list[Dvh]

    def interval(self, metric: str) -> tuple[float, float] | tuple[None, None]:
        """The 95% interval, widened where needed to hold the most likely value."""
        centre = self.delivered.metric(metric)
        if centre is None:
            return None, None
        low, high = _bounds(np.array([dvh.metric(metric) for dvh in self.samples]), np.array(centre))
        return float(low), float(high)

    def volumes_cc(self, dose_gy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        drawn = np.array([dvh.volume_at(dose_gy) for dvh in self.samples])
        return _bounds(drawn, self.delivered.volume_at(dose_gy))


def dvh_bands(regions: Sequence[Region], planned: Volume, delivered: Volume, samples: Iterable[Volume]) -> list[Band]:
    """For each region that has any part in the dose grid."""
    bands = [Band(r, r.dvh(planned), r.dvh(delivered), []) for r in regions if r.coverage]
    for dose in samples:
        for band in bands:
            band.samples.append(band.region.dvh(dose))
    return bands


def _bounds(drawn: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Weibull positions: with few samples the default ones give an interval that is too narrow.
    low, high = np.percentile(drawn, PERCENTILES, axis=0, method="weibull")
    return np.minimum(low, centre), np.maximum(high, centre)
