"""Fits models/discrepancy.safetensors to the known errors of simulated courses."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from scipy import stats
from torch import Tensor

from benchmarks.known_courses import COARSE, HARD, SMOOTH, Known, registered
from dicomnode.pipelines.models import save_model
from dicomnode.registration.clues import CLUES
from dicomnode.registration.discrepancy import CORRELATION_MM, EVERYWHERE, Discrepancy, along
from tests.real_data import ROOT

TRAINING = [*SMOOTH, *HARD, *COARSE]
FREEDOM, SHRINKAGE = 10.0, 0.004
# True errors have heavier tails than a Gaussian's, so no ellipsoids can hold both 50% and 95% of them.
# These are the shares aimed for. Non-smooth kinds differ so much that one not yet seen needs a margin.
AIMS = {"smooth": (0.515, 0.928), "other": (0.6, 0.965)}
LEVELS, TOLERANCES, MISS = (0.5, 0.95), (0.05, 0.025), 0.3  # a miss of one tolerance costs this much log likelihood


@dataclass(frozen=True)
class Errors:
    """At some points, each with the four nodes around it."""

    error: Tensor  # (point, 3)
    shares: Tensor  # (point, 4)
    clues: Tensor  # (point, 4, clue)
    posterior: Tensor  # (point, 4 * 4, 3 * 3): the covariances between the nodes
    pulled: Tensor  # the same, of the term along the pull
    smooth: Tensor  # (point, 4, 4): their correlations in a smooth field

    def covariance(self, model: Discrepancy) -> Tensor:
        a, b, c, d = (model.sizes(self.clues) * self.shares[..., None]).unbind(-1)
        a, b, c, d = (size[:, :, None] * size[:, None] for size in (a, b, c, d))
        anywhere = (b * (EVERYWHERE + (1 - EVERYWHERE) * self.smooth)).sum((1, 2))[:, None]
        sliding = (c * self.smooth).sum((1, 2))[:, None] * torch.tensor([0, 0, 1])
        full = a.flatten(1)[:, None] @ self.posterior + d.flatten(1)[:, None] @ self.pulled
        return full.view(-1, 3, 3) + torch.diag_embed(anywhere + sliding)

    def whitened(self, model: Discrepancy) -> tuple[Tensor, Tensor]:
        """The errors in standard deviations, and half the log determinants."""
        root = torch.linalg.cholesky(self.covariance(model))
        white = torch.linalg.solve_triangular(root, self.error[..., None], upper=False)[..., 0]
        return white, root.diagonal(dim1=1, dim2=2).log().sum(1)


@cache
def errors_of(known: Known, fraction: int) -> Errors:
    found = registered(known, fraction)
    likely, points = found.likely, found.points[:500]
    error = likely.to_scan.inverse()(found.true[:500]) - likely.to_scan.inverse()(likely.locate(points)[0])
    nodes, shares = likely.mesh.locate(points)
    nodes = likely.mesh.filled(torch.arange(likely.mesh.count)[:, None])[nodes, 0]
    deviations, places = found.draws.deviations[:, nodes], likely.mesh.nodes.points().reshape(-1, 3)[nodes]
    posterior = torch.einsum("spai,spbj->pabij", deviations, deviations).reshape(-1, 16, 9) / len(deviations)
    smooth = (-((torch.cdist(places, places) / CORRELATION_MM) ** 2) / 2).exp()
    roots = along(likely.mesh, found.draws.pull)[nodes]
    pulled = torch.einsum("paik,pbjk,pab->pabij", roots, roots, smooth).reshape(-1, 16, 9)
    return Errors(error, shares, found.draws.clues[nodes], posterior, pulled, smooth)


def fit(courses: Sequence[Known]) -> Discrepancy:
    """By a Student-t likelihood, and by the coverage within each anatomy and kind of course."""
    parts = [(known, errors_of(known, fraction)) for known in courses for fraction in known.fractions]
    data = Errors(*(torch.cat(field) for field in zip(*(vars(errors).values() for _, errors in parts), strict=True)))
    kinds = [("coarse",) if known.voxel_mm else (known.anatomy, bool(known.hard)) for known, _ in parts]
    group = torch.cat([torch.full((len(e.error),), kinds.index(k)) for k, (_, e) in zip(kinds, parts, strict=True)])
    aims = torch.tensor([AIMS["smooth" if parts[k][0] in SMOOTH else "other"] for k in group.unique()])
    every = data.clues.flatten(0, 1)
    mean, deviation, limits = every.mean(0), every.std(0), every.quantile(torch.tensor([0.001, 0.999]), dim=0)
    weights, offsets = torch.zeros(len(CLUES), 4), torch.tensor([-0.5, -2.5, -2.5, 0.0])

    def model() -> Discrepancy:
        raw = weights / deviation[:, None]
        return Discrepancy(raw, offsets - mean @ raw, limits, torch.zeros(1))

    def loss(miss: float) -> Tensor:
        optimiser.zero_grad()
        white, half_log = data.whitened(model())
        squared = white.square().sum(1)
        total = (half_log + (FREEDOM + 3) / 2 * (squared / FREEDOM).log1p()).mean() + SHRINKAGE * weights.square().sum()
        held = torch.sigmoid((torch.tensor(stats.chi2.ppf(LEVELS, 3)).log() - squared.log()[:, None]) / 0.1)
        shares = torch.stack([held[group == each].mean(0) for each in group.unique()])
        total = total + miss * ((shares - aims) / torch.tensor(TOLERANCES)).square().mean(0).sum()
        total.backward()
        return total

    for miss in (0.0, MISS):
        optimiser = torch.optim.LBFGS(
            [weights.requires_grad_(), offsets.requires_grad_()], 1, 60, line_search_fn="strong_wolfe"
        )
        optimiser.step(lambda miss=miss: loss(miss))
    with torch.no_grad():
        return replace(model(), shared=_shared(model(), courses))


def _shared(model: Discrepancy, courses: Sequence[Known]) -> Tensor:
    pairs = [
        torch.stack([errors_of(known, fraction).whitened(model)[0].flatten() for fraction in pair])
        for known in courses
        for pair in itertools.combinations(known.fractions, 2)
    ]
    return torch.cat(pairs, dim=1).corrcoef()[0, 1:]


if __name__ == "__main__":
    fitted = fit(TRAINING)
    save_model(fitted, ROOT / "models/discrepancy.safetensors")
    for name, row in zip(CLUES, fitted.weights.numpy(), strict=True):
        print(f"{name:>14}", row.round(2))
    print(f"Correlation between the errors of two CBCTs: {float(fitted.shared):.2f}")
