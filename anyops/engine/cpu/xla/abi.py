"""The leading fields of the structs in `xla/ffi/api/c_api.h`. Minor versions only append."""

import re
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

MAJOR_VERSION = 0
INTERNAL_ERROR = 13


def _define_struct(name: str, **fields: Any) -> Any:
    header = {"struct_size": c_size_t, "extension_start": c_void_p}
    return type(name, (Structure,), {"_fields_": list((header | fields).items())})


Version = _define_struct("Version", major=c_int, minor=c_int)
Buffer = _define_struct("Buffer", dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
Buffers = _define_struct("Buffers", size=c_int64, types=c_void_p, items=POINTER(POINTER(Buffer)))
ErrorArguments = _define_struct("ErrorArguments", message=c_char_p, code=c_int)
Api = _define_struct(
    "Api",
    version=Version,
    internal_api=c_void_p,
    create_error=CFUNCTYPE(c_void_p, POINTER(ErrorArguments)),
)


class Scalar(Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


Attributes = _define_struct(
    "Attributes", size=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(Scalar))
)
CallFrame = _define_struct(
    "CallFrame",
    api=POINTER(Api),
    context=c_void_p,
    stage=c_int,
    operands=Buffers,
    results=Buffers,
    attributes=Attributes,
)
Handler = CFUNCTYPE(c_void_p, POINTER(CallFrame))
"""Returns an error or null. A frame with an extension asks for the handler's metadata."""


class Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("version", Version), ("traits", c_int))


class MetadataExtension(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(Metadata)),
    )


def read_minor_version(include_directory: str) -> int:
    header = Path(include_directory, "xla/ffi/api/c_api.h").read_text("utf-8")
    return int(re.findall(r"#define XLA_FFI_API_MINOR (\d+)", header)[0])
