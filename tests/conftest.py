import atexit
import gc
import os
import signal
import tempfile

import jax
import pytest
import scipy.linalg  # noqa: F401  # Loads SciPy's BLAS, so that it can be limited.
from hypothesis import HealthCheck, settings
from support import LIBRARIES
from threadpoolctl import threadpool_limits

# The tests compile hundreds of kernels, which do not belong in the user's cache. The workers of
# pytest-xdist inherit the variable.
if "ANYOPS_CACHE_DIR" not in os.environ:
    _cache_directory = tempfile.TemporaryDirectory(prefix="anyops-tests-")
    os.environ["ANYOPS_CACHE_DIR"] = _cache_directory.name
    atexit.register(_cache_directory.cleanup)

# At the default, half of a run goes to collecting among the frameworks' long-lived objects.
gc.set_threshold(200_000)
# A background job starts with SIGINT ignored, which the tests' subprocesses would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def limit_blas_threads():
    """The workers of pytest-xdist fill the cores, and BLAS's threads would spin against them."""
    with threadpool_limits(1, user_api="blas"):
        yield


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]
