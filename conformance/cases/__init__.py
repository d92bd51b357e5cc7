"""Every operator's case, by the operator's name."""

from . import (
    cholesky,
    discrete,
    least_squares,
    lu,
    products,
    solve,
    spectral,
    vectorize,
)

CASES = {
    case.name: case
    for module in (
        cholesky,
        lu,
        solve,
        spectral,
        products,
        discrete,
        vectorize,
        least_squares,
    )
    for case in module.CASES
}
