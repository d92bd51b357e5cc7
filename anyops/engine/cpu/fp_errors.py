"""Contexts with a fixed NumPy error state, for calls too short to afford `np.errstate`.

`Context.run` takes a seventh of its time. The callee sees none of the caller's context variables.
A context cannot be entered twice at once, so each call needs a copy.
"""

from contextvars import Context

import numpy as np

_IGNORING, _RAISING = Context(), Context()
_IGNORING.run(np.seterr, all="ignore")
_RAISING.run(np.seterr, all="raise")

copy_ignoring_context = _IGNORING.copy
copy_raising_context = _RAISING.copy
