"""Compile IR to machine code with llvmlite, through the cache, and load it."""

__lazy_modules__ = ["anyops.engine.planning.cache", "llvmlite.binding"]

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from anyops.engine.cpu.printer import lay_out_scratch, print_llvm
from anyops.engine.ir.instructions import Function
from anyops.engine.ir.verifier import verify_function
from anyops.engine.planning.cache import read_entry, write_entry

# The IR is already blocked, unrolled and vectorized, so LLVM's own pipelines would only cost time.
_PASSES = ("sroa", "instruction_combine", "aggressive_dce", "simplify_cfg")

_lock = threading.Lock()
# A child that was forked during a compile would inherit llvmlite's lock, held for good.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Processor(NamedTuple):
    triple: str
    name: str
    features: str


class MachineCode(NamedTuple):
    call: Callable[..., int]
    """Takes the address of the scratch memory and then the parameters. It releases the GIL."""
    scratch_bytes: int
    library: object
    """Owns the memory of the code."""
    key: str


_loaded: dict[str, MachineCode] = {}


def _call_llvm[T](function: Callable[[], T]) -> T:
    """Run `function` on a thread of its own, where Ctrl-C cannot leave llvmlite half updated."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            with _lock:
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="anyops-compiler")
    thread.start()
    thread.join()
    return future.result()


@cache
def get_host_processor() -> Processor:
    def detect() -> Processor:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features().flatten()
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    return _call_llvm(detect)


@cache
def _get_target_machine(processor: Processor) -> "llvm.TargetMachine":
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        cpu=processor.name, features=processor.features, reloc="pic", codemodel="small"
    )


@cache
def _get_linker() -> "llvm.LLJIT":
    # RuntimeDyld may map a kernel's code and constants over 2 GiB apart, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def emit_object_code(assembly: str, processor: Processor) -> bytes:
    machine, module = _get_target_machine(processor), llvm.parse_assembly(assembly)
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    manager = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _compute_key(assembly: str, processor: Processor) -> str:
    inputs = (assembly, llvm.llvm_version_info, processor, _PASSES)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _link(code: bytes, name: str, *symbols: str) -> Any:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_get_linker(), name)


def link_copy(assembly: str, name: str, *symbols: str) -> Any:
    """Return a library with its own copy of the globals, which maps `symbols` to addresses."""
    processor = get_host_processor()

    def load() -> Any:
        key = _compute_key(assembly, processor)
        if (code := read_entry(key)) is None:
            write_entry(key, code := emit_object_code(assembly, processor))
        return _link(code, name, *symbols)

    return _call_llvm(load)


def load_function(function: Function) -> MachineCode:
    assembly, processor = print_llvm(function), get_host_processor()

    def load() -> MachineCode:
        key = _compute_key(assembly, processor)
        if key not in _loaded:
            code = read_entry(key)
            if code is None:
                verify_function(function)
                code = emit_object_code(assembly, processor)
                write_entry(key, code)
            library = _link(code, key, "kernel")
            parameter_types = [ctypes.c_int64] * (1 + len(function.parameters))
            call = ctypes.CFUNCTYPE(ctypes.c_int64, *parameter_types)(library["kernel"])
            call.__name__ = "kernel"  # type: ignore[attr-defined]  # Profilers show it.
            _loaded[key] = MachineCode(call, lay_out_scratch(function)[1], library, key)
        return _loaded[key]

    return _call_llvm(load)
