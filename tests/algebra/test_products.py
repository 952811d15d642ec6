from contextlib import contextmanager

import numpy as np
import pytest
import torch

from eigh_autotune.algebra.products import close_product, matmul


def factors(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(3, *shape, dtype=dtype, generator=generator).to(device) for shape in ((48, 256), (256, 40))]


def relative_error(product, a, b):
    exact = a.cpu().numpy().astype(np.clongdouble) @ b.cpu().numpy().astype(np.clongdouble)
    return np.abs(product.cpu().numpy() - exact).max() / np.abs(exact).max()


@contextmanager
def lowest_precision(device):
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.float16):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
def test_full_precision_keeps_the_dtype_and_its_grade(device, dtype):
    a, b = factors(device, dtype)
    product = matmul(a, b)
    assert product.dtype == dtype
    assert relative_error(product, a, b) < 16 * torch.finfo(dtype).eps


@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
def test_split_product_keeps_sixteen_bits_at_any_scale(device, scale):
    a, b = (scale * x for x in factors(device))
    product = matmul(a, b, "bf16x3")
    assert product.dtype == torch.float32
    assert relative_error(product, a, b) < 2**-16


@pytest.mark.parametrize("precision", ["full", "bf16x3"])
def test_settings_change_no_bit(device, precision):
    a, b = factors(device)
    with lowest_precision(device):
        product = matmul(a, b, precision)
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.is_autocast_enabled(device.type)
    assert torch.equal(product, matmul(a, b, precision))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("scale", [1, 2.0**-120, 2.0**115])
def test_a_close_product_is_far_within_single_precision_for_any_terms(device, dtype, scale):
    """In the second pair all terms are equal, and their roundings add up."""
    equal = [torch.full(shape, 0.1, dtype=dtype, device=device) for shape in ((1, 4, 256), (1, 256, 4))]
    for pair in factors(device, dtype), equal:
        a, b = (each.to(torch.promote_types(dtype, torch.float64)) * scale for each in pair)
        with torch.autocast(device.type):
            assert relative_error(close_product(a, b), a, b) < 2.0**-24
