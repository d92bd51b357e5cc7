"""The current thread's floating-point modes and flags, through C's `fenv.h`."""

import ctypes
import sys

libc = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
FloatEnvironment = ctypes.c_int64 * 16  # Larger than any platform's `fenv_t`.
DEFAULT_FLOAT_ENVIRONMENT = FloatEnvironment()
libc.fegetenv(DEFAULT_FLOAT_ENVIRONMENT)


def _find_flags_of_square(x: float) -> int:
    libc.feclearexcept(-1)
    _ = x * x
    return int(libc.fetestexcept(-1))


FE_UNDERFLOW = _find_flags_of_square(1e-200) & ~_find_flags_of_square(0.1)
"""Its value differs between platforms."""
