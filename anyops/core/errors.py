"""The errors that depend on an array's values."""

from dataclasses import dataclass

from numpy.linalg import LinAlgError

Index = tuple[int, ...]


class _MatrixError(LinAlgError):
    def __init__(self, message: str, index: Index | None = None) -> None:
        super().__init__(message)
        self.index = index


class NotPositiveDefiniteError(_MatrixError):
    """A matrix has no Cholesky factor, or has NaN or infinity in the triangle read.

    Attributes:
        index: The matrix's index in its argument's batch; `None` if chunk sizes are unknown.
    """


class SingularMatrixError(_MatrixError):
    """A matrix has a pivot that is zero, or that is rounding noise by the measure of `rtol`.

    Attributes:
        index: The matrix's index in its argument's batch; `None` if chunk sizes are unknown.
    """


@dataclass(frozen=True)
class Failure:
    """How an operator words the numerical failure of one matrix."""

    error: type[_MatrixError]
    problem: str

    def at(self, operator: str, argument: str, index: Index | None) -> _MatrixError:
        return self.error(
            f"{operator}: {_name_matrix(argument, index)} {self.problem}, "
            'or pass on_error="nan" to get NaN for the matrices that fail',
            index,
        )


SINGULAR = Failure(
    SingularMatrixError,
    "is singular (a pivot is zero to within rtol). Look for dependent or zero rows and columns",
)


def invalid_pivot(
    operator: str, index: Index | None, position: int, value: int, rows: int
) -> ValueError:
    """The error for the pivot at the 0-based `position` of the matrix at `index`."""
    where = "a matrix's pivots" if index is None else _name_matrix("pivots", (*index, position))
    message = (
        f"{operator}: pivot {position + 1} must lie in {position + 1}..{rows}, "
        f"but {where} holds {value}"
    )
    if value == position:
        message += ". Pivots are 1-based; for SciPy's or JAX's, pass pivots + 1"
    return ValueError(message)


def _name_matrix(argument: str, index: Index | None) -> str:
    if index is None:
        return f"a matrix of {argument}"
    return f"{argument}[{', '.join(map(str, index))}]" if index else argument
