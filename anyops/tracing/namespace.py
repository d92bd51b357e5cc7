"""The Array API namespace of tracers, which also serves NumPy's own functions on them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anyops.core.dtypes import SUPPORTED
from anyops.tracing.functions import (
    conversion,
    creation,
    elementwise,
    indexing,
    linalg,
    manipulation,
    products,
    reductions,
)
from anyops.tracing.scope import TracingError
from anyops.tracing.tracer import Tracer, UnsupportedNameError

_DATA_DEPENDENT = ("argwhere", "compress", "extract", "flatnonzero", "nonzero", "unique")
_UFUNC_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod"}


def _bind_dtype_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args: function(x.dtype if isinstance(x, Tracer) else x, *args)


_MEMBERS: dict[str, Any] = {
    **{name: getattr(np, name) for name in SUPPORTED if hasattr(np, name)},
    **{name: getattr(np, name) for name in ("e", "inf", "nan", "newaxis", "pi")},
    **{name: getattr(np, name) for name in ("broadcast_shapes", "isdtype")},
    **{name: _bind_dtype_function(getattr(np, name)) for name in ("can_cast", "finfo", "iinfo")},
    **{name: getattr(Tracer, name).fget for name in ("ndim", "shape", "size")},
    **elementwise.FUNCTIONS,
    **{
        name: getattr(module, name)
        for module in (conversion, creation, indexing, manipulation, products, reductions)
        for name in module.__all__
    },
    "__array_namespace_info__": np.__array_namespace_info__,
    "iscomplexobj": lambda x: x.dtype.kind == "c",
}
globals().update(_MEMBERS)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if name.startswith(_DATA_DEPENDENT):
        advice = "Its shape depends on values. Use where, sort or argsort, whose shapes are static"
        raise UnsupportedNameError(name, advice)
    raise UnsupportedNameError(name)


def _find_member(name: str) -> Any:
    return _MEMBERS.get(name) or __getattr__(name)


def find_numpy_function(function: Callable[..., Any]) -> Any:
    module, name = function.__module__, function.__name__
    if module == "numpy.linalg":
        return linalg.NUMPY_FORMS.get(name) or getattr(linalg, name)
    return _find_member(name if module == "numpy" else f"{module}.{name}")


def dispatch_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[object], options: Mapping[str, Any]
) -> Any:
    name = ufunc.__name__
    if method == "__call__" and not options:
        return _find_member(name)(*inputs)
    if method == "reduce" and name in _UFUNC_REDUCTIONS:
        own = {"axis": 0} | {key: x for key, x in options.items() if x is not None or key == "axis"}
        return _find_member(_UFUNC_REDUCTIONS[name])(*inputs, **own)
    if method == "outer" and not options:
        x, y = map(conversion.to_tracer, inputs)
        return _find_member(name)(x[(..., *[None] * y.ndim)], y)
    if method != "__call__":
        raise UnsupportedNameError(f"{name}.{method}")
    if set(options) == {"out"}:
        if not isinstance(target := options["out"][0], Tracer):
            raise TracingError(
                "a NumPy array cannot be modified in place with a traced value. "
                "Write x = x + y, or make it with zeros_like(x) or array_namespace(x).zeros"
            )
        target[...] = _find_member(name)(*inputs)
        return target
    if name != "vecdot":
        raise UnsupportedNameError(f"{name} with {', '.join(options)}", "Use astype or where")
    return products.vecdot(*inputs, **options)
