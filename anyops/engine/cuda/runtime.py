"""NVRTC and the CUDA driver. Nothing else in anyops calls them."""

import ctypes
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc
from cuda.core import Program, ProgramOptions

from anyops.engine.cuda.printer import KERNEL_NAME
from anyops.engine.planning.cache import read_entry, write_entry


def _check_status(action: str, status: Any, *results: Any) -> Any:
    """Return the result of a driver call, or raise `RuntimeError` for its status."""
    if status:
        description = driver.cuGetErrorString(status)[1].decode()
        raise RuntimeError(f"anyops could not {action}: {status.name} ({description})")
    return results[0] if results else None


def compile_source(source: str, architecture: str) -> bytes:
    """Return a cubin for an architecture such as `"sm_90"`. This needs no GPU."""
    key = hashlib.sha256(repr((source, architecture, nvrtc.nvrtcVersion())).encode()).hexdigest()
    if (code := read_entry(key)) is None:
        # The IR says where products are fused, and its algorithms rely on the other roundings.
        options = ProgramOptions(arch=architecture, std="c++17", fma=False)
        try:
            code = bytes(Program(source, "c++", options).compile("cubin").code)
        except Exception as error:
            raise RuntimeError(
                f"anyops could not compile a CUDA kernel for {architecture}: {error}"
            ) from error
        write_entry(key, code)
    return code


class Device:
    """A GPU's primary context, which PyTorch, CuPy and JAX share."""

    def __init__(self, ordinal: int) -> None:
        action, names = f"open CUDA device {ordinal}", driver.CUdevice_attribute
        _check_status(action, *driver.cuInit(0))
        handle = _check_status(action, *driver.cuDeviceGet(ordinal))
        major, minor, self.max_shared_bytes = (
            int(_check_status(action, *driver.cuDeviceGetAttribute(name, handle)))
            for name in (
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                names.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self.architecture = f"sm_{major}{minor}"
        self.is_supported = 10 * major + minor in nvrtc.nvrtcGetSupportedArchs()[1]
        self._context = _check_status(action, *driver.cuDevicePrimaryCtxRetain(handle))

    def __enter__(self) -> None:
        _check_status("select a CUDA context", *driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def load_kernel(self, source: str, block_size: int, shared_bytes: int) -> "Kernel":
        code, action = compile_source(source, self.architecture), "load a CUDA kernel"
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self:
            module = _check_status(action, *driver.cuModuleLoadData(code))
            name = KERNEL_NAME.encode()
            function = _check_status(action, *driver.cuModuleGetFunction(module, name))
            _check_status(action, *driver.cuFuncSetAttribute(function, limit, shared_bytes))
        return Kernel(self, function, block_size, shared_bytes)


class Kernel(NamedTuple):
    device: Device
    function: object
    block_size: int
    shared_bytes: int

    def launch(self, stream: int, block_count: int, arguments: Sequence[int]) -> None:
        """Enqueue the kernel. `arguments` are the 64-bit words of its one struct."""
        words = (ctypes.c_int64 * (1 + len(arguments)))()
        address = ctypes.addressof(words)
        words[:] = [address + 8, *arguments]  # The driver takes an array of pointers.
        geometry = block_count, 1, 1, self.block_size, 1, 1, self.shared_bytes
        with self.device:
            status = driver.cuLaunchKernel(self.function, *geometry, stream, address, 0)
        _check_status("launch a CUDA kernel", *status)
