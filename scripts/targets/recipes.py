"""The section that measures `docs/recipes.md`. It needs geoopt and gpytorch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from targets.shared import Options, Rows, matrices, shrunk
from torch import Tensor

from eigh_autotune import eigh_many, patch
from eigh_autotune.benchmark.suites import SUITES
from eigh_autotune.measure import clock

Step = Callable[[], object]


def recipes(options: Options) -> Rows:
    """Other libraries' steps, as they are and under `patch()`."""

    def milliseconds(step: Step) -> float:
        step()
        return 1e3 * clock.median_seconds(lambda _: step(), [None], options.device)

    for name, before, after, batched in steps(options):
        row = {"step": name, "ms": milliseconds(before)}
        with patch():
            row["patched_ms"] = milliseconds(after)
        yield row | ({"batched_ms": milliseconds(batched)} if batched else {})


def steps(options: Options) -> Iterator[tuple[str, Step, Step, Step | None]]:
    """Each as it comes, as it runs patched, and with `eigh_many` if that applies."""
    shapes = SUITES["optimizer"][1].shapes
    factors = [a for batch, n in shapes for a in matrices(options, batch // 12, n, "psd(3)")]

    def one_by_one(factors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return map(torch.linalg.eigh, factors)

    def roots(solve: Callable[..., object]) -> list[Tensor]:
        return [(q * w.clamp_min(1e-12) ** -0.25) @ q.T for w, q in solve(factors)]

    yield "shampoo", partial(roots, one_by_one), partial(roots, one_by_one), partial(roots, eigh_many)

    bases = [q for _, q in eigh_many(factors)]

    def by_qr() -> list[Tensor]:
        return [torch.linalg.qr(a @ q).Q for a, q in zip(factors, bases, strict=True)]

    def by_eigh(solve: Callable[..., object]) -> list[Tensor]:
        return [q.flip(1) for _, q in solve(factors)]

    yield "soap", by_qr, partial(by_eigh, one_by_one), partial(by_eigh, eigh_many)
    for name, step in ("geoopt", spd_distances(options)), ("gpytorch", multitask_likelihood(options)):
        yield name, step, step, None


def spd_distances(options: Options) -> Step:
    import geoopt

    both = matrices(options, 512, 64, "psd(0)")
    points, targets = (both + 0.1 * torch.eye(both.shape[-1], device=both.device)).chunk(2)
    manifold, points = geoopt.SymmetricPositiveDefinite(), points.clone().requires_grad_()
    return lambda: torch.autograd.grad(manifold.dist(points, targets).sum(), points)


def multitask_likelihood(options: Options) -> Step:
    import gpytorch

    (batch, count), tasks = shrunk(options, 16, 400), 4
    x, y = (torch.rand(batch, count, width, device=options.device) for width in (6, tasks))
    kernel = gpytorch.kernels.MultitaskKernel(gpytorch.kernels.MaternKernel(), tasks).to(options.device)
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(tasks).to(options.device)

    def step() -> None:
        prior = gpytorch.distributions.MultitaskMultivariateNormal(torch.zeros_like(y), kernel(x))
        likelihood(prior).log_prob(y).sum().backward()

    return step
