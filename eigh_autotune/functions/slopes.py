"""The slope of a caller's own function at each eigenvalue."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from eigh_autotune.foundation import torch_internals
from eigh_autotune.interface import refusals


def of(f: Callable[[Tensor], Tensor], w: Tensor, entry: str) -> Tensor:
    """The diagonal of f's Jacobian. A second product with it, by signs, shows whether there is more."""
    values, pull = _vjp(lambda x: f(x.clone()).to(x.dtype), w)
    ones = torch.ones_like(w)
    signs = ones.where(torch.arange(w.shape[-1], device=w.device) >= w.shape[-1] // 2, -1)
    slope, other = pull(ones)[0].detach(), pull(signs)[0].detach() * signs
    scale = slope.abs() + values.detach().abs().sum(-1, keepdim=True) / w.abs().sum(-1, keepdim=True)
    mixes = (other - slope).abs() > math.sqrt(torch.finfo(w.dtype).eps) * scale  # A compiler may round them apart.
    complaint = (
        f"matrix_function: {entry}{{}}: f mixes eigenvalues, and has derivatives only if it maps them entry by entry. "
        "Detach what it takes from several, such as their largest, or write the function with eigh."
    )
    return refusals.require(slope, ~mixes.any(-1), complaint)


def _vjp(f: Callable[[Tensor], Tensor], w: Tensor) -> Any:
    """That of `torch.func` refuses hooks on saved tensors, as checkpointing sets. Here they are set aside."""
    if torch.compiler.is_compiling() or torch_internals.transforms_are_active():
        return torch.func.vjp(f, w)
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        x = w.detach().requires_grad_()
        values = f(x) + 0 * x  # Autograd refuses a function that ignores its argument.
    return values, partial(torch.autograd.grad, values, x, retain_graph=True)
