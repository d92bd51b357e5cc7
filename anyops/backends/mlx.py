"""MLX, whose arrays have no device, and whose products are for floating dtypes only."""

from collections.abc import Callable
from typing import Any

from anyops.backends.patched import Patched
from anyops.core.aliases import Array, HostArray
from anyops.portable.backend import Backend


def _without_device(create: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args, device=None, **options: create(*args, **options)


class MlxBackend(Backend):
    def __init__(self, xp: Any) -> None:
        def sum_in_dtype(x: Array, *, dtype: Any = None, **options: Any) -> Array:
            return xp.sum(x, **options).astype(dtype or x.dtype)

        namespace = Patched(
            xp,
            arange=_without_device(xp.arange),
            argsort=lambda x, *, axis, stable=True: xp.argsort(x, axis),  # It is always stable.
            astype=lambda x, dtype, copy=True: xp.astype(x, dtype),  # Its result is a new array.
            bool=xp.bool_,
            full=_without_device(xp.full),
            sum=sum_in_dtype,
            zeros=_without_device(xp.zeros),
        )
        super().__init__(namespace)

    def device(self, x: Array) -> None:
        return None

    def from_numpy(self, x: HostArray, device: Any) -> Array:
        # Without a dtype, MLX narrows float64.
        return self.xp.array(x, dtype=self.dtype(x.dtype.name))

    def integer_matmul(self, x: Array, y: Array) -> Array:
        return self.xp.sum(x[..., :, :, None] * y[..., None, :, :], axis=-2)
