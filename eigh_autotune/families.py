"""Matrix families for probes, benchmarks and tests.

A family is named with its parameter and an optional factor: "rankdef", "dense(2)", "clustered*1e-36". Matrices are
built in double precision from a private generator and rounded once, so no setting of torch's changes them. The same
arguments give the same matrices; the CPU and a GPU draw different ones.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

ELEMENTS = 1 << 25  # Built at a time, to bound the double-precision temporaries.


@dataclass(frozen=True)
class _Draw:
    """The parts that families are made of, for `batch` matrices that will be rounded to `dtype`."""

    batch: int
    n: int
    dtype: torch.dtype
    generator: torch.Generator

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float64)

    @property
    def limits(self) -> torch.finfo:
        return torch.finfo(self.dtype)

    @property
    def index(self) -> Tensor:
        return torch.arange(self.n, dtype=torch.float64, device=self.generator.device)

    def gaussian(self, *shape: int) -> Tensor:
        return torch.randn(self.batch, *shape, dtype=self.wide, device=self.generator.device, generator=self.generator)

    def uniform(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.rand(self.batch, *shape, dtype=dtype, device=self.generator.device, generator=self.generator)

    def signs(self) -> Tensor:
        return 2 * self.uniform(self.n).round() - 1

    def even(self, first: float, last: float, count: int | None = None) -> Tensor:
        steps = self.n if count is None else count
        return torch.linspace(first, last, steps, dtype=torch.float64, device=self.generator.device)

    def geometric(self, first: float, last: float, count: int | None = None) -> Tensor:
        return 10 ** self.even(math.log10(first), math.log10(last), count)

    def symmetric(self) -> Tensor:
        return _hermitian(self.gaussian(self.n, self.n))

    def diagonal(self, values: Tensor) -> Tensor:
        return torch.diag_embed(values.to(self.wide).expand(self.batch, self.n))

    def banded(self, matrices: Tensor, width: int) -> Tensor:
        return matrices.tril(width).triu(-width)

    def orthogonal(self) -> Tensor:
        """Uniformly random up to column signs: n random reflectors, multiplied out as I - V T V'.

        That is three batched operations, where a QR factorisation would loop over the batch on a GPU.
        """
        v = self.gaussian(self.n, self.n).tril()
        pivots = v.diagonal(dim1=1, dim2=2)
        pivots += pivots.sgn() * torch.linalg.vector_norm(v, dim=1)
        t_inverse = (v.mH @ v).triu()
        t_inverse.diagonal(dim1=1, dim2=2).mul_(0.5)
        return self.diagonal(self.even(1, 1)) - v @ torch.linalg.solve_triangular(t_inverse, v.mH, upper=True)

    def planted(self, values: Tensor) -> Tensor:
        q = self.orthogonal()
        return (q * values.unsqueeze(-2)) @ q.mH

    def rotated(self, matrices: Tensor) -> Tensor:
        q = self.orthogonal()
        return q @ matrices @ q.mH


def _hermitian(matrices: Tensor) -> Tensor:
    half = matrices / 2
    return half + half.mH


def _normalised(matrices: Tensor) -> Tensor:
    largest = matrices.abs().amax((1, 2), keepdim=True)
    return matrices / largest.where(largest > 0, 1)


def _dense(draw: _Draw, decades: float = 0) -> Tensor:
    grading = draw.geometric(1, 10**-decades)
    return grading[:, None] * draw.symmetric() * grading


def _psd(draw: _Draw, decades: float = 0) -> Tensor:
    factor = draw.gaussian(draw.n, draw.n) * draw.geometric(1, 10**-decades)
    return factor @ factor.mH / draw.n


def _spectrum(draw: _Draw, decades: float = 0) -> Tensor:
    return draw.planted(draw.geometric(10**-decades, 1) * (1 - 2 * (draw.index % 2)))


def _deficient(draw: _Draw, factor: float) -> Tensor:
    quarter = draw.n // 4
    small, rest = draw.geometric(1e-8, 1e-6, quarter), draw.geometric(0.1, 1, draw.n - quarter)
    return draw.planted(torch.cat([factor * small, rest]))


def _repeated(draw: _Draw) -> Tensor:
    return draw.planted((draw.index * 16 / draw.n).floor() * 2 / 15 - 1)


def _clustered(draw: _Draw) -> Tensor:
    centres = 2 * (draw.index >= draw.n // 3) - 1
    return draw.planted(centres + 10 ** (draw.uniform(1) - 6) * draw.even(-1, 1))


def _band(draw: _Draw) -> Tensor:
    return draw.banded(draw.symmetric(), min(max(draw.n // 32, 2), 32)) + draw.diagonal(draw.even(-1, 1))


def _even_values(draw: _Draw) -> Tensor:
    return draw.even(1, 2 * draw.limits.eps) * draw.signs()


def _geometric_values(draw: _Draw) -> Tensor:
    return draw.geometric(1, 2 * draw.limits.eps) * draw.signs()


def _one_large_values(draw: _Draw) -> Tensor:
    return draw.even(1, 1).where(draw.index == 0, 2 * draw.limits.eps) * draw.signs()


_MIXTURE = (
    *["dense(2)"] * 6,
    *["psd(2)"] * 2,
    *("spectrum(2)", "rankdef", "nearrank", "repeated", "clustered", "band", "dense(4)"),
)


def _mixed(draw: _Draw) -> Tensor:
    parts = (draw.uniform() * len(_MIXTURE)).long()
    matrices = draw.diagonal(draw.even(0, 0))
    for family in dict.fromkeys(_MIXTURE):
        first = _MIXTURE.index(family)
        (chosen,) = torch.where((parts >= first) & (parts < first + _MIXTURE.count(family)))
        if len(chosen):
            matrices[chosen] = _parse(family)(replace(draw, batch=len(chosen)))
    return matrices


def _uniform(draw: _Draw) -> Tensor:
    entries = 2 * draw.uniform(draw.n, draw.n, dtype=draw.wide) - (1 + 1j if draw.dtype.is_complex else 1)
    return entries.tril() + entries.tril(-1).mH


def _even_band(draw: _Draw) -> Tensor:
    """The `even` spectrum in a band: each layer of random rotations of neighbouring rows widens it."""
    matrices = draw.diagonal(_even_values(draw))
    for layer in range(min(max(draw.n // 32, 2), 8)):
        first = torch.arange(draw.n - 1, device=matrices.device)[layer % 2 :: 2]
        angles = 2 * math.pi * draw.uniform(len(first), 1)
        for _ in range(2):
            x, y = matrices[:, first], matrices[:, first + 1]
            matrices[:, first] = angles.cos() * x + angles.sin() * y
            matrices[:, first + 1] = angles.cos() * y - angles.sin() * x
            matrices = matrices.mT
    return matrices


def _rank_one(draw: _Draw, shift: float = 0) -> Tensor:
    g = draw.gaussian(draw.n, 1).sgn() * 10 ** (-7 * draw.uniform(draw.n, 1))
    return g * g.mH + draw.diagonal(draw.even(shift, shift))


def _ones(draw: _Draw, first: float = 1, last: float = 1) -> Tensor:
    matrices = torch.ones_like(draw.diagonal(draw.index))
    matrices[:, 0, 0], matrices[:, -1, -1] = first, last
    return matrices


def _sparse_diagonal(draw: _Draw) -> Tensor:
    return draw.diagonal(draw.gaussian(draw.n).real.where(draw.uniform(draw.n).argsort(1) < 6, 0))


def _extreme(draw: _Draw, tiny: bool, huge: bool) -> Tensor:
    """`mixed` times 1e-36, 1e34 or each in turn; in double precision, as close to the ends of its range."""
    low, high = (1e-36, 1e34) if draw.limits.bits == 32 else (1e-306, 1e304)
    matrices = _normalised(_mixed(draw))
    matrices[0::2] *= low if tiny else high
    matrices[1::2] *= high if huge else low
    return matrices


def _two_clusters(draw: _Draw) -> Tensor:
    centres = 1 + (draw.index >= max(draw.n // 7, 1))
    return draw.planted(centres + 4 * draw.limits.eps * draw.uniform(draw.n))


def _wilkinson(draw: _Draw, size: int | None = None) -> Tensor:
    """Wilkinson matrices of `size` rows, glued by entries of sqrt(eps)."""
    size = min(size or draw.n, draw.n)
    place = draw.index % size
    beside = draw.even(1, 1).where(place < size - 1, math.sqrt(draw.limits.eps))[:-1]
    return draw.diagonal((place - (size - 1) / 2).abs()) + beside.diag(1) + beside.diag(-1)


def _graded_tridiagonal(draw: _Draw) -> Tensor:
    """Rows of random sizes over twelve decades."""
    sizes = 10 ** (-12 * draw.uniform(draw.n))
    beside = (sizes[:, 1:] * sizes[:, :-1]).sqrt()
    return draw.diagonal(sizes * draw.gaussian(draw.n).real) + beside.diag_embed(1) + beside.diag_embed(-1)


def _padded(draw: _Draw, constant: float) -> Tensor:
    """Five eighths of the rows are dense, as in 20 padded to 32."""
    size = -(-5 * draw.n // 8)
    matrices = draw.diagonal(draw.even(constant, constant))
    matrices[:, :size, :size] = replace(draw, n=size).symmetric()
    return matrices


def _scattered(draw: _Draw) -> Tensor:
    """Decoupled rows at random places, with entries both far above and far below the rest."""
    coupled = draw.uniform(draw.n) < 0.7
    entries = draw.signs() * 10 ** (12 * draw.uniform(draw.n) - 9)
    return (draw.symmetric() * (coupled[:, :, None] & coupled[:, None, :])) + draw.diagonal(entries * ~coupled)


def _constant_blocks(draw: _Draw) -> Tensor:
    """Rank four: blocks of very unequal sizes, each filled with one number."""
    block = (4 * (draw.index / draw.n) ** 0.25).long()
    return replace(draw, n=4).symmetric()[:, block[:, None], block]


def _spiked_ones(draw: _Draw) -> Tensor:
    return _ones(draw) + draw.diagonal(draw.n * (draw.index < 2))


def _householder_projector(draw: _Draw, rank: int) -> Tensor:
    """H diag(w) H with H = I - 2/n, written out so that its blocks are exactly constant."""
    w = (draw.index < rank).double()
    return draw.diagonal(w) + (4 * w.sum() / draw.n**2 - 2 / draw.n * (w[:, None] + w))


def _helmert_projector(draw: _Draw, by_rows: bool) -> Tensor:
    """Onto ten of the rows, or of the columns, of Helmert's matrix: a mean, then each entry against those before it."""
    i = draw.index[:, None]
    basis = (draw.index < i).double() - i * (draw.index == i) + (i == 0)
    basis /= torch.linalg.vector_norm(basis, dim=1, keepdim=True)
    chosen = (basis if by_rows else basis.T)[:: max(draw.n // 10, 1)][:10]
    return draw.diagonal(draw.even(0, 0)) + chosen.T @ chosen


def _tree(draw: _Draw, parents: Tensor) -> Tensor:
    """The adjacency matrix, from the parent of each node but the first."""
    edges = (parents.floor()[..., None] == draw.index) & (draw.index[:, None] > 0)
    return draw.diagonal(draw.even(0, 0)) + edges + edges.mT


def _tree_laplacian(draw: _Draw) -> Tensor:
    adjacency = _tree(draw, draw.uniform(draw.n) * draw.index)
    return draw.diagonal(adjacency.sum(2)) - adjacency


def _arrow(draw: _Draw, diagonal: Tensor, tip: int) -> Tensor:
    matrices = draw.diagonal(diagonal)
    matrices[:, tip] = matrices[:, :, tip] = 1
    return matrices


def _near_limit(family: str, overflow: bool) -> Callable[[_Draw], Tensor]:
    """Scaled as in LAPACK's tests, by the square root of the overflow or underflow threshold."""
    return lambda draw: _parse(family)(draw) * math.sqrt(draw.limits.max if overflow else draw.limits.tiny)


_GRADED: dict[str, Callable[..., Tensor]] = {
    "dense": _dense,
    "mirrored": lambda draw, decades=0: _dense(draw, decades).flip(1, 2),
    "psd": _psd,
    "spectrum": _spectrum,
}

_PLAIN: dict[str, Callable[[_Draw], Tensor]] = {
    "rankdef": partial(_deficient, factor=0),
    "nearrank": partial(_deficient, factor=1),
    "repeated": _repeated,
    "clustered": _clustered,
    "band": _band,
    "mixed": _mixed,
}

# The 18 types of LAPACK's ddrvst, in its order.
_LAPACK: dict[str, Callable[[_Draw], Tensor]] = {
    "zero": lambda draw: draw.diagonal(draw.even(0, 0)),
    "identity": lambda draw: draw.diagonal(draw.even(1, 1)),
    "diagonal": lambda draw: draw.diagonal(_even_values(draw)),
    "diagonal_geometric": lambda draw: draw.diagonal(_geometric_values(draw)),
    "diagonal_one_large": lambda draw: draw.diagonal(_one_large_values(draw)),
    "diagonal_large": _near_limit("diagonal_geometric", overflow=True),
    "diagonal_small": _near_limit("diagonal_geometric", overflow=False),
    "even": lambda draw: draw.planted(_even_values(draw)),
    "geometric": lambda draw: draw.planted(_geometric_values(draw)),
    "one_large": lambda draw: draw.planted(_one_large_values(draw)),
    "even_large": _near_limit("even", overflow=True),
    "even_small": _near_limit("even", overflow=False),
    "uniform": _uniform,
    "uniform_large": _near_limit("uniform", overflow=True),
    "uniform_small": _near_limit("uniform", overflow=False),
    "even_band": _even_band,
    "even_band_large": _near_limit("even_band", overflow=True),
    "even_band_small": _near_limit("even_band", overflow=False),
}

_HARD: dict[str, Callable[[_Draw], Tensor]] = {
    "rank_one": _rank_one,
    "rank_one_shifted": partial(_rank_one, shift=1e-30),
    "ones": _ones,
    "ones_spiked": partial(_ones, first=1e-5, last=1e5),
    "diagonal_sparse": _sparse_diagonal,
    "diagonal_positive": lambda draw: draw.diagonal(draw.geometric(1, 1e-14)),
    "tiny": partial(_extreme, tiny=True, huge=False),
    "huge": partial(_extreme, tiny=False, huge=True),
    "tiny_and_huge": partial(_extreme, tiny=True, huge=True),
    "two_clusters": _two_clusters,
    "wilkinson": _wilkinson,
    "wilkinson_glued": partial(_wilkinson, size=21),
    "wilkinson_rotated": lambda draw: draw.rotated(_wilkinson(draw)),
    "wilkinson_glued_rotated": lambda draw: draw.rotated(_wilkinson(draw, 21)),
    "graded_tridiagonal": _graded_tridiagonal,
    "padded_zeros": partial(_padded, constant=0),
    "padded_identity": partial(_padded, constant=1),
    "padded_large": partial(_padded, constant=1e8),
    "scattered": _scattered,
    "double_value": lambda draw: draw.planted(1 + (draw.index == 0).double()),
    "single_value": lambda draw: draw.planted(draw.even(1, 1)),
}

# Many equal entries, whose rounding errors are equal too, and so add up where those of random matrices cancel.
_STRUCTURED: dict[str, Callable[[_Draw], Tensor]] = {
    "constant_blocks": _constant_blocks,
    "constant_blocks_mirrored": lambda draw: _constant_blocks(draw).flip(1, 2),
    "ones_two_spikes": _spiked_ones,
    "householder_rank_two": partial(_householder_projector, rank=2),
    "householder_rank_ten": partial(_householder_projector, rank=10),
    "helmert_rows": partial(_helmert_projector, by_rows=True),
    "helmert_columns": partial(_helmert_projector, by_rows=False),
    "tree_binary": lambda draw: _tree(draw, (draw.index - 1) / 2),
    "tree_laplacian": _tree_laplacian,
    "arrow_first": lambda draw: _arrow(draw, draw.even(2, 2), 0),
    "arrow_last": lambda draw: _arrow(draw, (3 * draw.index / draw.n).floor(), -1),
}

_BUILDERS = _GRADED | _PLAIN | _LAPACK | _HARD | _STRUCTURED

LAPACK: tuple[str, ...] = tuple(_LAPACK)
FAMILIES: tuple[str, ...] = (
    *("dense(0)", "dense(1)", "dense(2)", "dense(4)", "psd(2)", "psd(3)", "spectrum(2)"),
    *_PLAIN,
    *LAPACK,
)
HARD: tuple[str, ...] = ("dense(12)", "mirrored(12)", "zero", *_HARD)
STRUCTURED: tuple[str, ...] = tuple(_STRUCTURED)

_NUMBER = r"\d+(?:\.\d*)?(?:e[+-]?\d+)?"


def _parse(family: str) -> Callable[[_Draw], Tensor]:
    match = re.fullmatch(rf"(\w+)(?:\(({_NUMBER})\))?(?:\*({_NUMBER}))?", "".join(family.lower().split()))
    if match is None or match[1] not in _BUILDERS or (match[2] and match[1] not in _GRADED):
        names = ", ".join(f"{name}(c)" if name in _GRADED else name for name in _BUILDERS)
        raise ValueError(f"unknown matrix family {family!r}; choose from {names}")
    name, decades, factor = match.groups()
    if decades and float(decades) > 300:
        raise ValueError(f"matrix family {family!r} spans more than the 300 decades that double precision holds")
    build = partial(_GRADED[name], decades=float(decades)) if decades else _BUILDERS[name]
    return (lambda draw: build(draw) * float(factor)) if factor else build


def generate(
    family: str,
    batch: int,
    n: int,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Tensor:
    """A contiguous (batch, n, n) tensor of exactly symmetric or Hermitian matrices."""
    build = _parse(family)
    matrices = torch.empty(batch, n, n, dtype=dtype, device=device)
    if matrices.numel():
        generator = torch.Generator(matrices.device).manual_seed(seed)
        for part in matrices.split(max(ELEMENTS // n**2, 1)):
            part.copy_(_hermitian(build(_Draw(len(part), n, dtype, generator))))
    return matrices
