"""The array type of the tracing namespace, which records operations instead of computing."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from anyops.tracing.program import Program, Variable
from anyops.tracing.scope import Scope, TracingError, get_scope, make_escape_error
from anyops.tracing.trace import Trace

type Operand = Tracer | complex

STALE = Scope(Trace())
"""The scope of a tracer whose memory, in NumPy, has been written through another array."""

_METHODS = (
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "conj", "conjugate", "copy"),
    *("cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "prod", "ravel", "repeat"),
    *("round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)


@cache
def get_namespace() -> ModuleType:
    """Return the namespace, which is imported late because it is built on this module."""
    return importlib.import_module("anyops.tracing.namespace")


# NumPy takes microseconds for it.
get_dtype_name: Callable[[Any], str] = lru_cache(256)(lambda dtype: np.dtype(dtype).name)


def _bind_function(name: str) -> Callable[..., Tracer]:
    return lambda *operands: getattr(get_namespace(), name)(*operands)


def _bind_operator(name: str) -> tuple[Callable[..., Tracer], ...]:
    """Return the plain, the reflected and the in-place method."""
    apply = _bind_function(name)
    return (
        apply,
        lambda x, y: apply(y, x),
        lambda x, y: get_namespace().assign_in_place(x, apply(x, y)),
    )


def _refuse(problem: str) -> Callable[..., NoReturn]:
    def raise_error(x: Tracer, *args: object, **kwargs: object) -> NoReturn:
        x.validate()
        raise TracingError(problem)

    return raise_error


class Storage(NamedTuple):
    """The tracers that would share memory in NumPy."""

    aliases: list[Tracer]
    owner: Scope | None
    """The only scope that may write; `None` for an argument of a vectorized function."""


class ViewOrigin(NamedTuple):
    base: Tracer
    create_view: Callable[[Tracer], Tracer]
    key: tuple[object, ...] | None = None
    """The index of the view in `base`, through which a write is passed on."""


class Tracer:
    """One item's array, of which only the shape and the dtype are known."""

    __slots__ = ("origin", "scope", "storage", "variable")
    device = None

    def __init__(self, variable: Variable, scope: Scope | None = None) -> None:
        self.variable, self.scope = variable, scope or get_scope()
        self.storage: Storage | None = None
        self.origin: ViewOrigin | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.variable.dtype)

    @property
    def ndim(self) -> int:
        return len(self.variable.shape)

    @property
    def size(self) -> int:
        return math.prod(self.variable.shape)

    def validate(self) -> Variable:
        """Return the variable, after bringing a view up to date with a write to its base."""
        if self.scope is STALE:
            if self.origin is None:
                raise TracingError(
                    "this array was modified through a transposed or reshaped view. Assign to "
                    "the array itself, or to a copy() of the view"
                )
            view = self.origin.create_view(self.origin.base)
            assert self.storage
            self.variable, self.scope = view.variable, self.origin.base.scope
            self.storage.aliases.append(self)
        elif not self.scope.is_open:
            raise make_escape_error()
        return self.variable

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TracingError("a scalar has no len() and cannot be unpacked. Check the signature")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Callable[..., Tracer]:
        if name.startswith("_") or name == "variable":
            raise AttributeError(name)
        if name not in _METHODS:
            raise UnsupportedNameError(f"the array attribute {name}")
        function = getattr(get_namespace(), name)
        return lambda *args, **kwargs: function(self, *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return get_namespace()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> Any:
        return get_namespace().dispatch_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(
        self, function: Any, types: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        return get_namespace().find_numpy_function(function)(*args, **kwargs)

    def reshape(self, *shape: Any) -> Tracer:
        return _bind_function("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tracer:
        return _bind_function("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Tracer:
        return self.ravel().copy()

    T, mT = property(_bind_function("transpose")), property(_bind_function("matrix_transpose"))
    real, imag = property(_bind_function("real")), property(_bind_function("imag"))

    __bool__ = _refuse(
        "the value of a traced array is not known, so it cannot decide an if, while, and, or, "
        "not, min or max. Use where, &, |, ~, minimum, maximum or anyops.while_loop"
    )
    __float__ = __complex__ = __int__ = item = tolist = _refuse(
        "a traced array cannot become a Python number, as float(), int(), the math module or "
        "assignment to a NumPy array need. Use astype, the functions of NumPy or "
        "array_namespace(x), and assign to an array from zeros_like(x) or xp.zeros"
    )
    __index__ = _refuse(
        "a traced integer cannot be a size, a slice bound or a list index. "
        "Use take, where or anyops.while_loop"
    )
    __array__ = _refuse(
        "a traced array cannot be converted to a NumPy array. Use stack or xp.asarray instead of "
        "np.array, @ instead of .dot, and xp.take(table, i) instead of table[i] or np.take. "
        "Assign to an array "
        "from zeros_like(x) or xp.zeros, where xp is array_namespace(x)"
    )

    __getitem__, __setitem__ = _bind_function("get_item"), _bind_function("set_item")
    __add__, __radd__, __iadd__ = _bind_operator("add")
    __sub__, __rsub__, __isub__ = _bind_operator("subtract")
    __mul__, __rmul__, __imul__ = _bind_operator("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _bind_operator("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _bind_operator("floor_divide")
    __mod__, __rmod__, __imod__ = _bind_operator("remainder")
    __pow__, __rpow__, __ipow__ = _bind_operator("pow")
    __matmul__, __rmatmul__, __imatmul__ = _bind_operator("matmul")
    __and__, __rand__, __iand__ = _bind_operator("bitwise_and")
    __or__, __ror__, __ior__ = _bind_operator("bitwise_or")
    __xor__, __rxor__, __ixor__ = _bind_operator("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _bind_operator("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _bind_operator("bitwise_right_shift")
    __divmod__, __rdivmod__ = _bind_operator("divmod")[:2]
    __neg__, __pos__ = _bind_function("negative"), _bind_function("positive")
    __abs__, __invert__ = _bind_function("abs"), _bind_function("bitwise_invert")
    __lt__, __le__ = _bind_function("less"), _bind_function("less_equal")
    __gt__, __ge__ = _bind_function("greater"), _bind_function("greater_equal")
    __eq__ = _bind_function("equal")  # type: ignore[assignment]
    __ne__ = _bind_function("not_equal")  # type: ignore[assignment]
    __copy__, __round__ = _bind_function("copy"), _bind_function("round")


class UnsupportedNameError(TracingError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on tracers and on their namespace."""

    def __init__(self, subject: str, advice: str = "") -> None:
        advice = advice or (
            "Write it with the functions of array_namespace(x) and the operators of anyops, "
            "or call it outside the function"
        )
        super().__init__(f"{subject} is not supported in a vectorized function. {advice}")


def trace_function(
    function: Callable[..., Sequence[Tracer]],
    inputs: Sequence[Variable],
    *,
    keeps_operators: bool = False,
) -> tuple[Program, list[Variable]]:
    """Return the program of `function`, and the variables of an enclosing trace that it uses."""
    trace = Trace(keeps_operators=keeps_operators)
    with Scope(trace):
        outputs = [x.variable for x in function(*map(Tracer, inputs))]
    return trace.extract_program(inputs, outputs, hoists=False)


def record_many(
    primitive: str, operands: Sequence[Tracer], results: Sequence[Variable], **attributes: Hashable
) -> list[Tracer]:
    scope, variables = get_scope(), [x.validate() for x in operands]
    recorded = scope.trace.record(primitive, variables, results, **attributes)
    return [Tracer(x, scope) for x in recorded]


def record(
    primitive: str,
    operands: Sequence[Tracer],
    shape: Sequence[int],
    dtype: DTypeLike,
    **attributes: Hashable,
) -> Tracer:
    result = Variable(tuple(map(operator.index, shape)), get_dtype_name(dtype))
    return record_many(primitive, operands, [result], **attributes)[0]
