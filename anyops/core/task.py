"""What an operator hands to a backend, and what its body hands back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

from anyops.core.aliases import Array
from anyops.core.axes import Axes
from anyops.core.errors import Failure, Index
from anyops.core.shapes import Shape

Arrays = tuple[Array, ...]
Runner = Callable[..., Arrays]


class KernelResult(NamedTuple):
    """A body's results, in which failed matrices are already NaN, and where it failed."""

    outputs: Arrays
    failed: Array | None = None
    """A mask over the batch of the first operand."""
    invalid_pivots: Array | None = None
    """A mask over the second operand, the pivots."""


@dataclass(frozen=True)
class _PullbackBody:
    """A pullback in the form of a body. Equal ones share their traced program."""

    pullback: Callable[..., Arrays]
    needs_gradient: tuple[bool, ...]

    def __call__(self, backend: Any, *arrays: Array, **options: Any) -> KernelResult:
        count = (len(arrays) - len(self.needs_gradient)) // 2
        groups = arrays[:count], arrays[count : 2 * count], arrays[2 * count :]
        gradients = self.pullback(backend, *groups, self.needs_gradient, **options)
        return KernelResult(tuple(compress(gradients, self.needs_gradient)))


@dataclass(frozen=True)
class Task:
    """A validated call without its arrays, so that it can run on any slice, on any backend.

    The arrays that go with it share one working dtype (pivots and the operands of logical
    operators aside), and vectors have been given the axis that makes them matrices.
    """

    name: str
    """The operator that the user called, for messages."""
    routine: str | None
    """The LAPACK routine or NumPy ufunc that equals `body` on regular input, if there is one."""
    operands: tuple[str, ...]
    operand_dtypes: tuple[str, ...]
    """The working dtype of each operand; int32 for pivots, which may have any integer dtype."""
    pivots_index: int | None
    axes: Axes
    independent: str
    """The core axes that can be sliced like batch axes."""
    dtypes: tuple[str, ...]
    """The results' dtypes."""
    body: Callable[..., KernelResult]
    options: Mapping[str, Any]
    failure: Failure | None
    """What to raise for a failed matrix; `None` leaves it NaN."""
    pullback: Callable[..., Arrays] | None
    reads: tuple[bool, ...]
    """For each operand and then each result, whether the pullback needs its values."""
    constants: tuple[int, ...]
    """The indices of floating results that have no gradient."""
    stages: "tuple[Task, Task] | None" = None
    """The same work as a task on the first operand, and one on its results and the second."""
    ignores_failures: bool = False
    """Whether `on_error="nan"` was passed, so that a GPU need not be waited for."""
    additive: str = ""
    """The core axes that can be sliced if the results that lack them are summed over slices."""
    origin: Index | None = ()
    """Where the first operand's batch starts in the user's array; `None` if that is unknown."""

    def evaluate(self, backend: Any, *arrays: Array) -> KernelResult:
        return self.body(backend, *arrays, **self.options)

    def derive_pullback(self, needs_gradient: Sequence[bool]) -> "Task":
        """The task from the cotangents, the results and the operands to the needed gradients."""
        assert self.pullback
        operands, needed = self.axes.operands, [i for i, x in enumerate(needs_gradient) if x]
        results = tuple(operands[int(x)] if x.isdigit() else x for x in self.axes.results)
        return replace(
            self,
            routine=None,
            operands=(*(f"array {i}" for i in range(2 * len(results))), *self.operands),
            operand_dtypes=(*self.dtypes, *self.dtypes, *self.operand_dtypes),
            pivots_index=None,
            axes=Axes((*results, *results, *operands), tuple(operands[i] for i in needed)),
            independent="",
            additive=self.independent,
            dtypes=tuple(self.operand_dtypes[i] for i in needed),
            body=_PullbackBody(self.pullback, tuple(needs_gradient)),
            failure=None,
            pullback=None,
            constants=(),
            stages=None,
        )

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Any]:
        return self.axes.result_shapes(self.operands, shapes)

    def compute_mask_shapes(self, shapes: Sequence[Shape]) -> tuple[Shape | None, Shape | None]:
        """Return the shapes of the masks of a `KernelResult`; `None` for one that cannot raise."""
        failed = self.axes.batches(shapes)[0] if self.failure else None
        return failed, None if self.pivots_index is None else shapes[self.pivots_index]

    def create_error(self, index: Index) -> Exception:
        """Return the error for the true entry at `index` of this slice's mask of failures."""
        assert self.failure
        return self.failure.at(self.name, self.operands[0], self.locate(index))

    def locate(self, index: Index) -> Index | None:
        """The index in the user's array of the matrix at `index` of this slice."""
        if self.origin is None:
            return None
        return tuple(map(sum, zip(self.origin, index, strict=True))) if self.origin else index
