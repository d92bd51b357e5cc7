"""Type aliases."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

type Array = Any
"""An array of any library. The standard has no static type that all libraries satisfy."""

type HostArray = NDArray[Any]


class Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    ArrayT = TypeVar("ArrayT", bound=Shaped, default=HostArray)
else:
    from typing import TypeVar  # Takes no default before Python 3.13.

    ArrayT = TypeVar("ArrayT", bound=Shaped)

type Operand[T] = T | HostArray | Sequence[Any] | complex
"""An array, or data that joins the library of the other operands."""
