"""Products at the grade of their dtype, whatever TF32 and autocast say."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eigh_autotune.algebra.products import Multiply, hermitian_part
from eigh_autotune.foundation import torch_internals
from eigh_autotune.routines.base import Shape, Work
from eigh_autotune.routines.operator import Operation, like_vectors, outside_autograd

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.schedule import Schedule


class Product(Operation):
    """A B, with derivatives of every order. The option says that B is lower triangular."""

    name, ranks = "product", (2, 2)

    def in_torch(self, times: Multiply, option: int, *tensors: Tensor) -> Tensor:
        return times(*tensors)

    def in_complex(self, option: int, *tensors: Tensor) -> Tensor:
        """One real product, in which A's real and imaginary parts meet the rows of B and of i B."""
        a, b = tensors
        left, right = a.resolve_conj(), torch.stack((b, 1j * b), -2).flatten(-3, -2)
        both = self.compute(0, torch.view_as_real(left).flatten(-2), torch.view_as_real(right).flatten(-2))
        return torch.view_as_complex(both.unflatten(-1, (b.shape[-1], 2)))

    def differentiable(self, option: int, *tensors: Tensor) -> Tensor:
        result = outside_autograd(self.name, list(tensors), option)
        with torch_internals.single_level():
            return _Factors.apply(*tensors, (result,))

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0][0], shapes[1][1]

    def add_launches(self, schedule: "Schedule", work: Work, *arrays: Any) -> None:
        from eigh_autotune.kernels.dense.product import product

        a, b, out = arrays
        product(schedule, work.batch, a, b._replace(triangle="lower" if work.option else None), out)

    def admissible(self, option: int, *noise: Tensor) -> Sequence[Tensor]:
        return noise[0], noise[1].tril() if option else noise[1]


class _Factors(torch_internals.SingleLevelFunction):
    """Makes a product that was computed outside autograd a function of its factors."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, result: tuple[Tensor]) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)
        return result[0]

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor, _: None) -> Tensor:
        with torch_internals.set_forward_grad(True):  # For an outer `torch.func.jvp`.
            a, b = (torch_internals.unpack_dual(each, 0)[0] for each in ctx.saved_tensors)
            return matmul(da, b) + matmul(a, db)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (for_a, for_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        return matmul(gradient, b.mH) if for_a else None, matmul(a.mH, gradient) if for_b else None, None


class Assembly(Operation):
    """Q diag(f) Q', for orthonormal Q and real f. It is exactly Hermitian if the option says so, and on our kernels."""

    name, ranks = "assembly", (2, 1)

    def in_torch(self, times: Multiply, option: int, *tensors: Tensor) -> Tensor:
        q, f = tensors
        result = times(q * f.unsqueeze(-2), q.mH)
        return hermitian_part(result) if option else result

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0][0], shapes[0][0]

    def add_launches(self, schedule: "Schedule", work: Work, *arrays: Any) -> None:
        from eigh_autotune.kernels.dense.product import assemble

        assemble(schedule, work.batch, *arrays)

    def admissible(self, option: int, *noise: Tensor) -> Sequence[Tensor]:
        return like_vectors(noise[0]), noise[1]


matmul, assembly = Product(), Assembly()
