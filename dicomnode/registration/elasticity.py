"""The prior: a St Venant-Kirchhoff solid that also resists bending, with a stiffness for each tissue."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from dicomnode.geometry.compiled import compiles
from dicomnode.registration import kernels
from dicomnode.registration.mesh import Mesh

POISSON = 0.3
LAME = 2 * POISSON / (1 - 2 * POISSON)  # lambda over mu
BENDING_MM = 30.0
TETHER_PER_MM2 = 1e-3  # at each node: it holds only what nothing else does
CRUSHED, BARRIER = 0.4, 20.0


@dataclass(frozen=True, eq=False)
class ElasticPrior:
    """Energy density mu (|E|^2 + LAME/2 tr(E)^2 + BENDING_MM^2 |grad grad u|^2), with Green's strain E = (F'F - I) / 2.

    Moduli are already divided by the temperature, so the energy is a negative log density. Without the
    last term, a prior that is soft enough for real motion has samples as rough as its mesh. An element
    below CRUSHED of its volume meets a logarithmic barrier, which makes the energy of a fold infinite.
    """

    mesh: Mesh
    shear_per_mm3: Tensor  # mu in each cube of the solid

    @property
    def _mu(self) -> Tensor:
        return self.shear_per_mm3 * self.mesh.size_mm**3 / 6

    @cached_property
    def _bends(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The second differences whose nodes are all in the solid, scaled so that their squares sum to the energy."""
        mesh = self.mesh
        ids, free = np.arange(mesh.count).reshape(mesh.nodes.shape), mesh.free
        compliance = mesh.mean_at_nodes(1 / self.shear_per_mm3).cpu().numpy()
        steps, parts, places = np.eye(3, dtype=int), [], []
        for a, b in itertools.combinations_with_replacement(steps, 2):
            extent = np.array(ids.shape) - a - b
            nodes = np.stack([ids[tuple(map(slice, s, s + extent))].ravel() for s in (0 * a, a, b, a + b)], axis=1)
            nodes = nodes[free[nodes].all(1)]
            root = np.sqrt((2 - a @ b) * BENDING_MM**2 / mesh.size_mm / compliance[nodes].mean(1))
            where = np.repeat(np.arange(len(nodes)), 4), nodes.ravel()
            parts.append(sparse.csr_array((np.outer(root, [1, -1, -1, 1]).ravel(), where), (len(nodes), mesh.count)))
            places.append(nodes)
        return sparse.vstack(parts, "csr"), np.concatenate(places)

    @cached_property
    def coupling(self) -> sparse.csr_array:
        """The Hessian of the bending and the tether, which are quadratic, for each component."""
        bends, _ = self._bends
        return sparse.csr_array(2 * bends.T @ bends + sparse.diags_array(TETHER_PER_MM2 * self.mesh.free))

    @cached_property
    def _coupling_by_row(self) -> tuple[Tensor, Tensor, Tensor]:
        matrix, device = self.coupling, self.mesh.device
        columns, starts = (torch.from_numpy(v).to(device, torch.long) for v in (matrix.indices, matrix.indptr[:-1]))
        return columns, starts, torch.from_numpy(matrix.data).to(device)

    def __call__(self, displacement: Tensor) -> tuple[Tensor, Tensor]:
        """The energy and its gradient, for each of (chain, node, 3) displacements."""
        if compiles(displacement):
            constants = self._mu.repeat_interleave(6), LAME, self.mesh.size_mm, CRUSHED, BARRIER
            energy, gradient = kernels.elastic(displacement, self.mesh.edges, *constants)
        else:
            energy, gradient = self.strained(displacement)
        # In double precision, since a stiff solid's second differences cancel almost wholly.
        columns, starts, values = self._coupling_by_row
        by_node = displacement.transpose(0, 1).flatten(1).double().contiguous()
        force = torch.nn.functional.embedding_bag(columns, by_node, starts, mode="sum", per_sample_weights=values)
        energy = energy + (force * by_node).sum(0).view(-1, 3).sum(1) / 2
        return energy, gradient + force.float().unflatten(1, (-1, 3)).transpose(0, 1)

    def _densities(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """Each tetrahedron's elastic energy, and its first Piola stress."""
        green = ((f[..., None] * f[..., None, :]).sum(-3) - torch.eye(3, device=f.device)) / 2
        trace = green.diagonal(dim1=-2, dim2=-1).sum(-1)
        energy = (green.square().sum((-2, -1)) + LAME / 2 * trace.square()) * self._mu[:, None]
        return energy, (2 * f @ green + LAME * trace[..., None, None] * f) * self._mu[:, None, None, None]

    def strained(self, displacement: Tensor) -> tuple[Tensor, Tensor]:
        """The twin of `kernels.elastic`."""
        f = self.mesh.deformation_gradients(displacement)
        (energy, piola), (ratio, push) = self._densities(f), _crushing(f)
        depth = (ratio / CRUSHED).clamp(1e-20, 1).log()
        energy = torch.where(ratio > 0, energy + BARRIER / 2 * depth**2, torch.inf)
        stress = torch.where((ratio > 0)[..., None, None], piola + BARRIER * depth[..., None, None] * push, 0)
        forces = torch.einsum("...ctij,taj->...cai", stress, self.mesh.shape_gradients)
        return energy.sum((-2, -1), dtype=torch.float64), self.mesh.sum_at_nodes(forces)

    def energy_by_cube(self, displacement: Tensor) -> Tensor:
        """Where the elastic and bending energy of one displacement lies."""
        bends, nodes = self._bends
        bent = np.square(bends @ displacement.cpu().numpy()).sum(1)
        at_nodes = displacement.new_tensor(np.bincount(nodes.ravel(), np.repeat(bent / 4, 4), self.mesh.count))
        shared = (at_nodes / self.mesh.cubes_at_nodes)[self.mesh.cells].sum(1)
        return self._densities(self.mesh.deformation_gradients(displacement))[0].sum(1) + shared

    def hessian(self, displacement: Tensor) -> Tensor:
        """Gauss-Newton element matrices, shaped (cell, 8, 3, 8, 3). `coupling` is the rest."""
        f, shape = self.mesh.deformation_gradients(displacement), self.mesh.shape_gradients
        pushed, mu = (shape @ f.mT).flatten(2), self._mu.view(-1, 1, 1)
        outer = ((mu * pushed).mT @ pushed).view(-1, 8, 3, 8, 3)
        metric = (mu * (f @ f.mT).flatten(2)).mT @ (shape @ shape.mT).flatten(1)
        total = outer.mul(LAME).add_(outer.transpose(1, 3)).add_(metric.view(-1, 3, 3, 8, 8).permute(0, 3, 1, 4, 2))
        # The barrier counts from a little above where it starts, since steps and samples go there.
        near = (self.mesh.volume_ratios(displacement) < 1.5 * CRUSHED).any(1).nonzero()[:, 0]
        ratio, push = _crushing(f[near])
        pushed = (shape @ (push * (1.5 - ratio / CRUSHED).clamp(0, 0.5)[..., None, None]).mT).flatten(2)
        return total.index_add_(0, near, (pushed.mT @ pushed).view(-1, 8, 3, 8, 3), alpha=4 * BARRIER)


def _crushing(f: Tensor) -> tuple[Tensor, Tensor]:
    """det F, and the derivative of its logarithm."""
    a, b, c = f.unbind(-1)
    cofactors = torch.stack([torch.linalg.cross(*pair) for pair in ((b, c), (c, a), (a, b))], dim=-1)
    ratio = (a * cofactors[..., 0]).sum(-1)
    return ratio, cofactors / ratio.clamp(min=1e-6)[..., None, None]
