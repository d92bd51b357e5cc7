"""What a type checker must see in the installed package."""

from typing import Any, assert_type

from numpy.typing import NDArray

import anyops


class Tensor:
    shape: tuple[int, ...]


def check(tensor: Tensor, array: NDArray[Any]) -> None:
    assert_type(anyops.cholesky(tensor), Tensor)
    assert_type(anyops.cholesky(array), NDArray[Any])
    assert_type(anyops.cholesky([[1.0]]), NDArray[Any])
    assert_type(anyops.solve(tensor, array), Tensor)
    assert_type(anyops.solve(array, tensor), Tensor)
    assert_type(anyops.lu_factor(tensor).pivots, Tensor)
    assert_type(anyops.logical_and(tensor, 1), Tensor)
    assert_type(
        anyops.fusion_squared_mat_sub(tensor, tensor, return_intermediates=True).out, Tensor
    )
