import pytest
import torch
from contract import EVERY_FAMILY

from eigh_autotune import families
from eigh_autotune.families import LAPACK, generate


def spectrum(family, n=48):
    return torch.linalg.eigvalsh(generate(family, 3, n, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("n", [1, 2, 3, 23])
def test_every_family_is_hermitian_with_a_zero_or_normal_norm(device, dtype, n):
    for family in EVERY_FAMILY:
        a = generate(family, 3, n, dtype=dtype, device=device)
        assert (a.shape, a.dtype, a.device, a.is_contiguous()) == ((3, n, n), dtype, device, True)
        assert torch.equal(a, a.mH), family
        norms = a.abs().sum(1).amax(1)
        assert (norms.isfinite() & ((norms == 0) | (norms >= torch.finfo(dtype).tiny))).all(), family


def test_planted_spectra_are_right_to_double_precision(device):
    n = 200
    a = generate("spectrum(3)", 2, n, dtype=torch.complex128, device=device).cpu()
    expected = torch.logspace(-3, 0, n, dtype=torch.float64) * (-1) ** torch.arange(n)
    assert (torch.linalg.eigvalsh(a) - expected.sort().values).abs().max() < 2e-14
    assert (a[0] - a[1]).abs().max() > 0.01 and a.abs().min() > 0


def test_families_have_the_spectra_that_they_are_named_for():
    assert len(LAPACK) == 18
    assert (spectrum("rankdef").abs() < 1e-14).sum(1).tolist() == [12] * 3
    assert spectrum("nearrank")[0, [0, 11, 12, 47]].tolist() == pytest.approx([1e-8, 1e-6, 0.1, 1], rel=1e-6)
    assert len(spectrum("repeated").round(decimals=9).unique()) == 16
    clustered = spectrum("clustered")
    assert (clustered < 0).sum(1).tolist() == [16] * 3 and 1e-6 <= (clustered.abs() - 1).abs().max() <= 1.1e-5
    assert spectrum("psd(2)").min() > 0
    for family in ("even", "even_band", "diagonal"):
        assert torch.allclose(spectrum(family).abs().sort().values, torch.linspace(0, 1, 48, dtype=torch.float64))
    assert (spectrum("rank_one").abs() > 1e-14).sum(1).tolist() == [1] * 3
    assert torch.allclose(spectrum("wilkinson_rotated", 21)[:, -2:], torch.tensor(10.7461941829).double())


def test_structured_families_are_the_projectors_and_graphs_that_they_are_named_for():
    for family, rank in {
        "householder_rank_two": 2,
        "householder_rank_ten": 10,
        "helmert_rows": 10,
        "helmert_columns": 10,
    }.items():
        assert torch.allclose(spectrum(family), (torch.arange(48) >= 48 - rank).double(), atol=1e-14), family
    assert (spectrum("constant_blocks").abs() > 1e-12).sum(1).tolist() == [4] * 3
    # A connected graph with one edge fewer than nodes.
    assert (spectrum("tree_laplacian") < 1e-12).sum(1).tolist() == [1] * 3
    assert generate("tree_laplacian", 1, 48)[0].trace() == generate("tree_binary", 1, 48).sum() == 2 * 47
    assert not generate("arrow_first", 1, 9)[0, 1:, 1:].triu(1).any()


def test_families_have_the_shapes_that_they_are_named_for():
    band = generate("band", 1, 128)[0]
    assert band.diagonal(4).all() and not band.triu(5).any()
    padded = generate("padded_identity", 1, 32)[0]
    assert padded[:20, :20].all() and torch.equal(padded[20:], torch.eye(32)[20:])
    assert generate("diagonal_sparse", 1, 32).count_nonzero() == 6
    assert torch.equal(generate("mirrored(12)", 2, 9), generate("dense(12)", 2, 9).flip(1, 2))
    assert generate("tiny_and_huge", 2, 9).abs().amax((1, 2)).log10().tolist() == pytest.approx([-36, 34])
    graded = generate("mixed", 300, 8)[:, -1, -1].abs() < 1e-3
    assert 0.35 < graded.float().mean() < 0.6  # Seven parts in fifteen.


def test_only_the_arguments_decide_the_matrices(monkeypatch):
    monkeypatch.setattr(families, "ELEMENTS", 2 * 16**2)
    expected, state = generate("mixed", 6, 16, seed=1), torch.get_rng_state()
    assert len(expected.unique(dim=0)) == 6
    assert not torch.equal(generate("mixed", 6, 16, seed=2), expected)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            again = generate("mixed", 6, 16, seed=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(again, expected) and torch.equal(torch.get_rng_state(), state)


def test_names_as_people_type_them():
    assert torch.equal(generate(" Dense( 2 ) * 4", 2, 5), 4 * generate("dense(2)", 2, 5))
    assert torch.equal(generate("dense", 2, 5), generate("dense(0)", 2, 5))


@pytest.mark.parametrize("family", ["gaussian", "dense(x)", "rankdef(2)", "dense(999)", ""])
def test_an_unknown_family_is_refused(family):
    with pytest.raises(ValueError, match="matrix family"):
        generate(family, 1, 4)
