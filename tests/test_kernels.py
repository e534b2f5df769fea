"""Each compiled loop against its torch twin, or against scipy."""

import gc
import importlib
import itertools
import signal
import sys

import numpy as np
import pytest
import torch
from scipy import ndimage, sparse

from dicomnode.dose.ordering import ascending
from dicomnode.geometry import compiled, depth_maps, ensemble, masks, scatter
from dicomnode.geometry.distances import distance_to, nearest_in
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import Resampling, bands, refine, resample, sample
from dicomnode.geometry.threads import on_all_cores
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.cycle import State
from dicomnode.motion.sliding import SlidingMotion
from dicomnode.registration.autocorrelation import autocorrelation
from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.elasticity import ElasticPrior
from dicomnode.registration.mesh import Mesh

CPU = torch.device("cpu")
EVEN = Grid.regular([-20, 3, 100], [1, 2, 3], [70, 23, 9], "a")
GRIDS = {
    "even": EVEN,
    "uneven": Grid(EVEN.x**3 / 2000, EVEN.y, np.array([100, 100.002, 103, 110, 110.5, 124]), "a"),
    "one slice": EVEN[3:4, :, :],
    "one column": EVEN[:, :, 5:6],
}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def smooth(grid, size_mm, seed=0):
    vectors = resample(noise(3, *grid.shape, seed=seed), grid, grid, 8.0)
    return vectors * size_mm / vectors.abs().max()


def blobs(shape, seed, level=0.0):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return values / values.std() > level


@pytest.fixture
def agree(in_torch):
    def check(compute, within=1e-4):
        ours = compute()
        with in_torch():
            twin = compute()
        for a, b in zip(*((v if isinstance(v, tuple) else (v,)) for v in (ours, twin)), strict=True):
            np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), atol=within, rtol=0)

    return check


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
@pytest.mark.parametrize("outside", [None, -7.0, np.nan])
def test_sampling(agree, grid, outside):
    values, points = (
        noise(2, *grid.shape),
        noise(1300, 3) * torch.tensor([25.0, 15, 10]) + torch.tensor([10.0, 25, 110]),
    )
    for given in (points, points.T.contiguous().T, points.view(26, 50, 3)[:, ::2], points[0], points[:0]):
        agree(lambda: (sample(values, grid, given, outside), grid.contains(given)), 2e-4)  # noqa: B023


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_a_point_that_is_no_number_is_outside(grid):
    points = torch.tensor([[np.nan, 5, 105], [0, np.inf, 105], [0, 5, -np.inf], [1e30, -1e30, np.nan]]).float()
    volume = Volume(noise(*grid.shape), grid)
    assert volume.sample(points, -7.0).tolist() == [-7] * 4
    assert volume.sample(points).isfinite().all()


@pytest.mark.parametrize("nodes", GRIDS.values(), ids=GRIDS)
def test_warping(agree, nodes):
    field, image = DisplacementField(smooth(nodes, 4), nodes, "a"), Volume(smooth(EVEN, 1, 1)[0], EVEN)
    wide = Grid.regular([-30, 0, 95], [0.15, 7, 9], [600, 8, 5], "a")
    agree(lambda: (field.pull(image, wide).values, field.pull(image, wide, 3.0).values, field.then(field).vectors))


def test_inverting(agree):
    field = DisplacementField(smooth(EVEN, 5), EVEN, "a")
    agree(lambda: field.nearest_preimage(EVEN.points()), 0.011)
    folded = DisplacementField(20 * noise(3, *EVEN.shape), EVEN, "a")
    assert folded.nearest_preimage(EVEN.points())[1] > 1


@pytest.mark.parametrize(("spacing", "blur_mm"), [(0.37, 0), (3.1, 1.5), (1.0, 0.6), (5, 9)])
def test_resampling(agree, spacing, blur_mm):
    grid = Grid.regular(0, [0.5, 1, 2], [300, 70, 40], "a")
    values, to = noise(2, *grid.shape), Grid.covering(np.array([-5.0, 20, 10]), np.array([120.0, 75, 30]), spacing, "a")
    both_ways, back = Resampling(grid, to, blur_mm), noise(1, *to.shape)
    agree(lambda: (resample(values, grid, to, blur_mm), both_ways(values), both_ways.transposed(back)))
    assert float((both_ways(values[:1]) * back).sum()) == pytest.approx(
        float((values[:1] * both_ways.transposed(back)).sum()), rel=1e-3
    )


def test_sums_over_a_few_places(agree):
    band, places = bands(EVEN, EVEN[:, ::5, :], 6.0, False)[1], torch.from_numpy(np.flatnonzero(blobs(EVEN.shape, 0)))
    agree(lambda: band.of_sparse(noise(2, len(places)), places, EVEN.shape))


def test_a_hessian_that_is_not_positive_is_an_error():
    with pytest.raises(torch.linalg.LinAlgError):
        Cholesky(Mesh(Grid.regular(0, 8, 2, "a"), CPU), torch.zeros(1, 8, 3, 8, 3), -sparse.eye_array(8))


def test_resampling_to_the_same_grid_gives_a_copy():
    values = noise(1, *EVEN.shape)
    assert resample(values, EVEN, EVEN).add_(1).sub(values).mean() == pytest.approx(1)


def test_refining_and_coarsening(agree):
    volume = Volume(noise(40, 23, 70), Grid.regular(0, [1, 2, 3], [70, 23, 40], "a"))
    agree(lambda: refine(volume.values[None], volume.grid, 1.0)[0])
    clamped = Volume(volume.values.clamp(-0.5, 1), volume.grid)
    assert volume.coarsened(4.0, (-0.5, 1)).numpy() == pytest.approx(clamped.coarsened(4.0).numpy(), abs=1e-5)


def test_taking_and_putting(agree):
    whole, places = noise(3, 300, 200), torch.randperm(59_000, generator=torch.Generator().manual_seed(0))[:40_000]
    shares = noise(40_000).sigmoid()
    agree(lambda: (scatter.take(whole, places), scatter.take_between(whole, places, 200, shares)))
    agree(lambda: scatter.put(noise(2, 40_000), places, torch.zeros(3, 300, 200)))


def test_many_fields_at_once(agree):
    fields, points, to = noise(37, 3, *EVEN.shape), GRIDS["uneven"].points().reshape(-1, 3)[::7], GRIDS["uneven"]
    displacing = ensemble.Displacing(EVEN, points)
    each = torch.stack([points + sample(field, EVEN, points) for field in fields], dim=1)
    assert displacing(ensemble.by_node(fields), points).numpy() == pytest.approx(each.numpy(), abs=2e-4)
    agree(lambda: displacing(fields, points[5:90], slice(5, 90)))
    each = torch.stack([resample(field, EVEN, to) for field in fields])
    np.testing.assert_allclose(ensemble.resampled(ensemble.by_node(fields), EVEN, to), each, atol=1e-5)


def test_autocorrelation_and_sorting(agree):
    agree(lambda: autocorrelation(noise(3, 9000), np.array([0, 1, 70, 5000, 9000, 20_000])), 0.05)
    agree(lambda: ascending(noise(5, 999).round(decimals=1).clamp(min=-0.0)), 0)


@pytest.mark.parametrize("shape", [(3, 3, 3), (14, 6, 9), (4, 12, 11)])
def test_the_mesh_and_its_factor(agree, shape):
    solid = blobs(np.subtract(shape, 1), 1, -0.7)
    mesh = Mesh(Grid.regular(0, 8, shape[::-1], "a"), CPU, solid)
    prior, u = ElasticPrior(mesh, torch.full([len(mesh.cells)], 0.004)), noise(mesh.count, 3)
    agree(lambda: (mesh.volume_ratios(u), mesh.on_grid(u, Grid.regular(-5, 2.7, 30, "a"))))
    coupling = prior.coupling + sparse.diags_array(1.0 * mesh.free)
    for count in (1, 11, 40):
        forces = noise(count, mesh.count, 3)
        agree(lambda: Cholesky(mesh, prior.hessian(u), coupling).solve(forces), 2e-4)  # noqa: B023
    # The factor's solution, put into the Hessian at rest by differences of the gradient, gives the force back.
    step = Cholesky(mesh, prior.hessian(0 * u), coupling).solve(forces[:1]) / 100
    back = 50 * (prior(step)[1] - prior(-step)[1]) + 100 * step
    assert back[0, mesh.free].numpy() == pytest.approx(forces[0, mesh.free].numpy(), abs=0.02)


@pytest.mark.parametrize("size_mm", [3, 14], ids=["gentle", "strained"])
def test_a_move_is_the_same_in_torch_and_when_only_a_part_is_asked_for(agree, size_mm):
    grid = Grid.regular(0, [2.5, 2.5, 2.5], [150, 16, 90], "a")
    whole, half = (smooth(grid, size_mm, seed).numpy() for seed in (0, 1))
    motion, states, near = (
        SlidingMotion(grid, CPU, whole, half),
        (State(0.3, 0.2), State(1.2, 0.7)),
        grid[40:46, 4:9, 70:80],
    )
    move, part = motion.between(*states), motion.between(*states, near)
    agree(lambda: (move.forward().vectors, move.jacobian().values))
    agree(lambda: move.backward(near).vectors, 0.03)
    assert move.forward().positions().numpy() == pytest.approx(move(grid.points()).numpy(), abs=1e-3)
    assert part.vectors.numel() < move.vectors.numel()
    assert part(near.points()).numpy() == pytest.approx(move(near.points()).numpy(), abs=1e-4)
    assert part.backward(near).vectors.numpy() == pytest.approx(move.backward(near).vectors.numpy(), abs=0.02)


@pytest.mark.parametrize("shape", [(9, 30, 21), (1, 17, 40), (12, 1, 1)])
def test_distances_are_scipys(shape):
    mask, spacing = blobs(shape, 0, 1.0), np.array([0.7, 2.0, 3.3])
    distance, nearest = nearest_in(mask, spacing)
    assert distance == pytest.approx(ndimage.distance_transform_edt(~mask, spacing[::-1]), rel=1e-5)
    offsets = np.subtract(np.unravel_index(nearest, shape), np.indices(shape)).T * spacing[::-1]
    assert mask.take(nearest).all()
    assert pytest.approx(distance, rel=1e-5) == np.linalg.norm(offsets, axis=-1).T
    assert np.isinf(distance_to(mask & False, 1.0)).all()


@pytest.mark.parametrize("rounds", [1, 3])
def test_morphology_is_scipys(rounds):
    mask, within = blobs((14, 30, 25), 0, -0.5), blobs((14, 30, 25), 1, -0.3)
    for axes, element in ((masks.SOLID, None), (masks.AXIAL, ndimage.generate_binary_structure(2, 1)[None])):
        assert (
            masks.grown(~mask, rounds, axes, within) == ndimage.binary_dilation(~mask, element, rounds, within)
        ).all()
        assert (masks.opened(mask, rounds, axes) == ndimage.binary_opening(mask, element, rounds)).all()
        assert (masks.closed(~mask, rounds, axes) == ndimage.binary_closing(~mask, element, rounds)).all()
    assert (masks.opened_by_squares(mask, rounds) == ndimage.binary_opening(mask, np.ones((1, 3, 3)), rounds)).all()
    assert (masks.fill_slices(mask) == [ndimage.binary_fill_holes(plane) for plane in mask]).all()


@pytest.mark.parametrize(("seed", "level"), [*itertools.product(range(3), (-0.5, 0.3, 1.8))])
def test_a_planes_depths_and_pieces_are_scipys(seed, level):
    inside, going_on = np.pad(blobs((50, 70), seed, level), 1), np.pad(blobs((50, 70), 9, 2.0), 1)
    distance = ndimage.distance_transform_edt(inside) - ndimage.distance_transform_edt(~inside)
    assert depth_maps.depth_of(np.float32(inside), 99.0) == pytest.approx(distance - np.sign(distance) / 2, abs=1e-4)
    for regions in (inside, ~inside):
        labels, _ = ndimage.label(regions, np.ones((3, 3)))
        true, found = regions & ~np.isin(labels, labels[going_on]), depth_maps.ending(regions, going_on)
        assert not true.any() if found is None else (found == true).all()


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


def test_no_result_depends_on_the_number_of_threads(threads):
    mesh = Mesh(Grid.regular(0, 8, [9, 8, 7], "a"), CPU)
    prior, found = ElasticPrior(mesh, torch.ones(len(mesh.cells))), []
    field, elements = DisplacementField(smooth(EVEN, 5), EVEN, "a"), prior.hessian(torch.zeros(mesh.count, 3))
    for count in (1, 2, 3):
        threads(count)
        factor = Cholesky(mesh, elements, prior.coupling + sparse.eye_array(mesh.count))
        found.append((field.preimage(EVEN.points()), field.then(field).vectors, factor.solve(noise(16, mesh.count, 3))))
    for other in found[1:]:
        assert torch.equal(found[0][0], other[0])
        assert torch.equal(found[0][1], other[1])
        assert other[2].numpy() == pytest.approx(found[0][2].numpy(), abs=1e-3)  # LAPACK's part may differ


def test_an_error_on_any_thread_is_raised(threads):
    threads(2)
    with pytest.raises(Exception, match="nopython"):
        scatter.take(noise(1, 9), torch.zeros(40_000, 2, dtype=torch.long))
    assert scatter.take(torch.ones(1, 9), torch.zeros(40_000, dtype=torch.long)).sum() == 40_000


def test_a_signal_during_a_kernel_is_raised_as_itself(threads):
    threads(2)
    whole, places = torch.ones(1, 9), torch.zeros(40_000, dtype=torch.long)
    scatter.take(whole, places)
    gc.disable()  # Python drops an error that is raised while it finalises other tests' objects
    usual = signal.signal(signal.SIGALRM, lambda *_: sys.exit(143))
    try:
        for k in range(40):
            with pytest.raises(SystemExit):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + k / 37_000)
                for _ in range(100_000):
                    scatter.take(whole, places)
    finally:
        signal.signal(signal.SIGALRM, usual)
        gc.enable()
    assert not compiled._launching.locked()


def test_a_damaged_cache_and_a_changed_part_are_compiled_anew(tmp_path, monkeypatch):
    name = compiled.__name__

    def result(number):
        (tmp_path / "part.py").write_text(f"from {name} import inlined\n@inlined\ndef part():\n return {number}")
        try:
            return importlib.import_module("kernel").kernel()
        finally:
            del sys.modules["part"], sys.modules["kernel"]

    source = f"from {name} import serial\nfrom part import part\n@serial\ndef kernel():\n return part()"
    (tmp_path / "kernel.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert (result(1), result(22)) == (1, 22)
    for suffix in ("nbc", "nbi"):
        assert [path.write_bytes(b"") for path in tmp_path.rglob(f"*.{suffix}")]
        assert result(22) == 22


def test_values_of_another_shape_never_reach_a_kernel():
    points = EVEN.points().reshape(-1, 3)
    for wrong in (
        lambda: sample(noise(1, 9, 23, 35), EVEN, points),
        lambda: Resampling(EVEN, GRIDS["uneven"])(noise(1, 9, 23, 35)),
        lambda: ensemble.Displacing(EVEN, points)(noise(2, 3, 9, 23, 35), points),
        lambda: ensemble.Displacing(EVEN, points * np.nan),
    ):
        with pytest.raises(ValueError, match=r"shape|finite"):
            wrong()


def test_work_side_by_side_keeps_its_order_and_gives_the_threads_back(threads):
    threads(2)
    assert [*on_all_cores(lambda k: (k, torch.get_num_threads()), range(9))] == [(k, 1) for k in range(9)]
    with pytest.raises(ZeroDivisionError):
        list(on_all_cores(lambda k: 1 / k, [3, 2, 0, 1]))
    assert torch.get_num_threads() == 2


def test_a_course_is_the_same_in_torch_and_on_two_threads(accumulate, course, in_torch, threads):
    course.add_cbct(error=(4, 0, 0))
    options = "--sampler", "laplace", "--samples", 16, "--mesh-mm", 16
    ours = accumulate(*options, out="ours")
    with in_torch():
        twin = accumulate(*options, out="twin")
    threads(2)
    for other in (twin, accumulate(*options, out="threads")):
        for name in ("Dmean", "D95%"):
            found = (summary["structures"]["Cube"]["metrics"][name] for summary in (ours, other))
            assert next(found) == pytest.approx(next(found), abs=0.01)
