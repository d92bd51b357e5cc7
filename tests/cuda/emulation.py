"""A GPU emulated on the host, whose memory is NumPy's."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from anyops.engine.cuda.printer import KERNEL_NAME

SHIM = Path(__file__).with_name("host_shim.h")
ENTRY = f"static void run_thread() {{ {KERNEL_NAME}(*(const Arguments*)kernel_arguments); }}"


class EmulatedDevice:
    max_shared_bytes = 227 << 10

    def __init__(self, directory):
        self.directory, self.sources, self.launch_count = directory, [], 0

    def load_kernel(self, source, block_size, shared_bytes):
        path = self.directory / f"kernel{len(self.sources)}.so"
        self.sources.append(source)
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-include", SHIM, "-xc++", "-"]
        subprocess.run([*command, "-o", path], input=source + ENTRY, text=True, check=True)
        return EmulatedKernel(self, ctypes.CDLL(path), block_size, shared_bytes)


class EmulatedKernel:
    def __init__(self, device, library, *geometry):
        self.device, self.library, self.geometry = device, library, geometry

    def launch(self, stream, block_count, arguments):
        self.device.launch_count += 1
        words = (ctypes.c_int64 * len(arguments))(*arguments)
        status = self.library.launch(block_count, *self.geometry, words)
        assert not status, ["", "a bounds check failed", "threads wait at different barriers"][
            status
        ]


class HostMemory:
    def get_address(self, x):
        return x.ctypes.data

    def get_strides(self, x):
        return tuple(stride // x.itemsize for stride in x.strides)

    def get_stream(self, x):
        return 0

    def is_capturing(self, x):
        return False

    def allocate(self, x, shape, dtype):
        return np.full(shape, 77, dtype)  # An entry that the kernel skips shows as a mismatch.

    def allocate_mask(self, x, shape):
        return np.zeros(shape, bool)
