"""An operator's pullback as its derivative in both modes, under PyTorch's transforms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyops.core.task import Arrays, KernelResult

type _Body = Callable[[Tensor], KernelResult]
type _Pullback = Callable[..., Arrays]


def get_primal(x: Tensor) -> Tensor:
    # There is only one level, and a compiled graph enters it without telling `forward_ad`.
    primal: Tensor = forward_ad.unpack_dual(x, level=0).primal
    return primal


class TransformableOperator(torch.autograd.Function):
    """Maps one stack of matrices to a body's outputs, followed by its mask of failures."""

    @staticmethod
    def forward(body: _Body, pullback: _Pullback, x: Tensor) -> Arrays:
        result = body(x)
        return *result.outputs, result.failed

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[_Body, _Pullback, Tensor], output: Arrays) -> None:
        ctx.pullback = inputs[1]
        ctx.save_for_backward(inputs[2], *output[:-1])
        ctx.save_for_forward(inputs[2], *output[:-1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Arrays:
        x, *results = ctx.saved_tensors
        return None, None, *ctx.pullback(cotangents[:-1], tuple(results), (x,), (True,))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Arrays:
        # PyTorch turns forward mode off here, which would zero an outer level's derivative.
        with forward_ad._set_fwd_grad_enabled(True):
            x, *results = map(get_primal, ctx.saved_tensors)
            transpose = torch.func.vjp(
                lambda *cotangents: ctx.pullback(cotangents, tuple(results), (x,), (True,))[0],
                *map(torch.zeros_like, results),
            )[1]
            return *transpose(tangents[-1]), None

    @staticmethod
    def vmap(
        info: object, axes: tuple[None, None, int], body: _Body, pullback: _Pullback, x: Tensor
    ) -> tuple[Arrays, tuple[int | None, ...]]:
        outputs = TransformableOperator.apply(body, pullback, x.movedim(axes[-1], 0))
        return outputs, tuple(None if own is None else 0 for own in outputs)
