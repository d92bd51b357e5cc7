"""A call of a vectorized function: trace it on one item, and run the program on the batch."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyops.calls.declaration import in_context, store_plan
from anyops.calls.program_plan import ProgramPlan, TracedFunction
from anyops.calls.snapshots import take_snapshot
from anyops.core import dtypes
from anyops.core.aliases import Array
from anyops.core.axes import Axes
from anyops.core.failure_sites import FailureSite
from anyops.core.host_data import get_unit
from anyops.core.labels import get_labeled_axes, validate_operand_labels
from anyops.core.shapes import Spec, broadcast, shape_of
from anyops.core.signature import Core, assign_letters, bind_sizes, format_core
from anyops.frameworks.torch.detection import get_dynamo_entry
from anyops.registry.lookup import plans
from anyops.registry.operands import collect_operands
from anyops.tracing import namespace as xp
from anyops.tracing.control_flow import Tree, flatten_tree, rebuild_tree
from anyops.tracing.functions.conversion import to_tracer
from anyops.tracing.inlining import inline_program
from anyops.tracing.loops import create_success_status, fold_failures, map_leading_axes
from anyops.tracing.program import Variable
from anyops.tracing.scope import Scope, TracingError, UserCall, current_scope, make_escape_error
from anyops.tracing.trace import Trace
from anyops.tracing.tracer import Storage, Tracer, trace_function

_MAX_CACHE_ENTRIES = 64
_MAX_TRACE_SIZE = 200_000


def _get_dtype(name: str, array: Array) -> str:
    """Return the dtype in which an array is traced."""
    backend = collect_operands([name], [array]).backend
    dtype = array.dtype if isinstance(array, Spec) else backend.dtype_name(array.dtype)
    dtypes.common({name: dtype}, (), "floating", lambda: "float64")
    return "float32" if dtype == "bfloat16" else dtype


def _describe_captured(value: object) -> tuple[Array, str]:
    name = "a captured value"
    try:
        (array,) = collect_operands([name], [value]).arrays
        if None in shape_of(array):
            raise TypeError(f"{name} must have known sizes. Call compute_chunk_sizes() first")
        return array, _get_dtype(name, array)
    except (TypeError, ValueError) as error:
        raise TracingError(str(error)) from None


def _store_bounded[K, V](cache: dict[K, V], key: K, value: V) -> V:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


class _Extraction(NamedTuple):
    traced: TracedFunction
    arrays: list[Variable]
    """The captured arrays that the program uses."""
    numbers: dict[str, list[Variable]]
    """The captured numbers that it uses, which become one vector for each dtype."""


class _Recording(NamedTuple):
    """The outcome of one run of the function."""

    traced: TracedFunction
    captured: list[Array]
    sites: tuple[FailureSite, ...]
    template: Tree
    snapshot: list[object] | None


class _Specialization:
    """The trace of a function for one list of core shapes and dtypes."""

    def __init__(
        self, types: Sequence[tuple[tuple[int, ...], str, bool]], sizes: dict[str, int]
    ) -> None:
        self.inputs, self.sizes = [Variable(*own) for own in types], sizes
        self.trace = Trace(keeps_operators=True)
        self.extractions: dict[object, _Extraction] = {}
        self.recording: _Recording | None = None


class Vectorized:
    """`results` is `None` for a function whose results may have any structure and shapes."""

    def __init__(
        self,
        function: Callable[..., Any],
        operands: Sequence[Core],
        results: Sequence[Core] | None,
        is_summed: bool = False,
    ) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self._operands, self._results, self._is_summed = operands, results, is_summed
        self.names = _name_arguments(function, len(operands))
        self.wrapper: Callable[..., Any] | None = None
        """The decorated function."""
        self._specializations: dict[object, _Specialization] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_specializations": {}}

    def __call__(self, values: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if untraced := get_dynamo_entry():
            return untraced("vectorize", partial(self, values, options))
        if current_scope.get() is not None:
            return self._inline(values, options)
        plan, arrays = self.prepare(values, options)
        return plan.call(arrays)

    def infer(self, *values: Any, **options: Any) -> Any:
        plan = self.prepare(values, options, allows_specs=True)[0]
        return plan.pack([Spec(shape, dtype) for shape, dtype in plan.results])

    def prepare(
        self, values: Sequence[Any], options: Mapping[str, Any], *, allows_specs: bool = False
    ) -> tuple[ProgramPlan, list[Array]]:
        """Run the function on tracers. Return the plan, and its operands."""
        try:
            key: Any = (self, *[(type(x), x.shape, x.dtype) for x in values])
            special = plans.get(key)
        except (AttributeError, RuntimeError, TypeError):
            key = special = None
        arrays = list(values)
        if special is None or len(special.trace) > _MAX_TRACE_SIZE:
            special, arrays, is_reusable = self._validate_arguments(values, allows_specs)
            if key and is_reusable:
                store_plan(key, special)
            else:
                key = None
        recording, snapshot = special.recording, take_snapshot(self.function, options)
        if recording is None or snapshot is None or snapshot != recording.snapshot:
            recording = self._record(special, options, snapshot)
            # A function that changes what it reads must run in every call.
            is_repeatable = snapshot and snapshot == take_snapshot(self.function, options)
            special.recording = recording if is_repeatable else None
        traced, captured, sites, template, _ = recording
        key = key and (
            key,
            traced,
            sites,
            template,
            type(template),
            *[(type(x), x.dtype) for x in captured],
        )
        arrays += captured
        plan = plans.get(key)
        if plan is None or (plan.is_bound_to_device and plan.device != _find_device(plan, arrays)):
            names = [*self.names, *(f"captured value {i + 1}" for i in range(len(captured)))]
            try:
                operands = collect_operands(names, arrays)
                plan = ProgramPlan(self.name, names, traced, operands, sites, template)
            except (TypeError, ValueError) as error:
                raise in_context(self.name, error) from None
            if key and operands.backend.plans_by_type:
                store_plan(key, plan)
        return plan, arrays

    def _record(
        self, special: _Specialization, options: Mapping[str, Any], snapshot: list[object] | None
    ) -> _Recording:
        call = UserCall(_describe_captured)
        with Scope(special.trace, call) as scope:
            arguments = [_create_argument(x, scope) for x in special.inputs]
            outputs, template = self._run_function(arguments, options)
            identity = (*[x.variable for x in outputs], *scope.failures, len(call.sites))
            extraction = special.extractions.get(identity) or _store_bounded(
                special.extractions, identity, self._extract(special, outputs, scope, call)
            )
        captured = [call.captured[x] for x in extraction.arrays]
        captured += [
            np.array([call.captured[x] for x in own], dtype)
            for dtype, own in extraction.numbers.items()
        ]
        return _Recording(extraction.traced, captured, tuple(call.sites), template, snapshot)

    def _validate_arguments(
        self, values: Sequence[Any], allows_specs: bool
    ) -> tuple[_Specialization, list[Array], bool]:
        """Also return the arguments as arrays, and whether their types decide all the rest."""
        if any(isinstance(x, Tracer) for x in values):
            raise make_escape_error()
        try:
            self._validate_count(values)
            if not allows_specs and any(isinstance(x, Spec) for x in values):
                raise TypeError("a Spec has no data. Pass it to anyops.infer")
            backend, arrays, untyped, device = collect_operands(self.names, values)
            shapes, sizes = self._match_shapes(list(map(shape_of, arrays)))
            kinds = dict(zip(self.names, map(_get_dtype, self.names, arrays), strict=True))
            if not set(dtypes.FLOATING).isdisjoint(kinds[name] for name in untyped):
                # Python numbers have no precision, and take that of the other arguments.
                default = partial(backend.default_dtype, "real floating", device)
                common = dtypes.real_part(dtypes.common(kinds, untyped, "floating", default))
                for name in untyped:
                    if kinds[name] in dtypes.FLOATING:
                        number = 1j if kinds[name] in dtypes.COMPLEX else 1.0
                        kinds[name] = np.result_type(common, number).name
            labeled_axes = list(map(get_labeled_axes, self.names, values))
            if any(labeled_axes):
                axes = Axes(tuple(assign_letters(self._operands, shapes)[0]), ())
                by_name = dict(zip(self.names, labeled_axes, strict=True))
                validate_operand_labels(by_name, axes, {}, None)
        except (TypeError, ValueError) as error:
            raise in_context(self.name, error) from None
        are_weak = [
            name in untyped and kinds[name] == "int64" and not x.shape
            for name, x in zip(self.names, arrays, strict=True)
        ]
        types = tuple(zip(shapes, kinds.values(), are_weak, strict=True))
        special = self._specializations.get(types)
        if special is None or len(special.trace) > _MAX_TRACE_SIZE:
            special = _store_bounded(self._specializations, types, _Specialization(types, sizes))
        is_reusable = backend.plans_by_type and all(
            x is array and not isinstance(x, Spec) and get_unit(x) is None
            for x, array in zip(values, arrays, strict=True)
        )
        return special, list(arrays), is_reusable

    def _validate_count(self, values: Sequence[Any]) -> None:
        if len(values) != len(self.names):
            raise TypeError(
                f"the signature has {len(self.names)} positional arguments, got {len(values)}. "
                "Pass the values that are not vectorized by keyword"
            )

    def _match_shapes(self, shapes: Sequence[Any]) -> tuple[list[tuple[int, ...]], dict[str, int]]:
        """Return the core shapes and the named sizes."""
        sizes: dict[str, int] = {}
        cores = list(map(partial(bind_sizes, sizes), self.names, self._operands, shapes))
        batches = (x[: len(x) - len(core)] for x, core in zip(shapes, cores, strict=True))
        broadcast(dict(zip(self.names, batches, strict=True)))
        return cores, sizes

    def _run_function(
        self, arguments: Sequence[Tracer], options: Mapping[str, Any]
    ) -> tuple[list[Tracer], Tree]:
        """Return the results, and their structure with `...` for each."""
        try:
            result = self.function(*arguments, **options)
        except ValueError as error:  # NumPy wraps the error of `array[index] = tracer`.
            if isinstance(error.__cause__, TracingError):
                raise error.__cause__.with_traceback(error.__traceback__) from None
            raise
        if type(result) is Tracer:
            result.validate()
            return [result], ...
        if isinstance(result, list) and len(self._results or ()) > 1:
            result = tuple(result)
        outputs = list(map(to_tracer, flatten_tree(result)))
        return outputs, rebuild_tree(result, iter([...] * len(outputs)))

    def _validate_results(self, outputs: Sequence[Tracer], sizes: Mapping[str, int]) -> list[Core]:
        if self._results is None:
            return [x.shape for x in outputs]
        code, known = getattr(self.function, "__code__", None), dict(sizes)
        context = f"{code.co_filename}:{code.co_firstlineno}: {self.name}" if code else self.name
        if len(outputs) != len(self._results):
            raise ValueError(
                f"{context}: the signature has {len(self._results)} results, but the function "
                f"returned {len(outputs)}. Return one array for each, in a tuple"
            )
        for index, (x, core) in enumerate(zip(outputs, self._results, strict=True)):
            if x.ndim != len(core):
                raise ValueError(
                    f"{context}: result {index + 1} must have the axes {format_core(core)}, got "
                    f"shape {x.shape}. Change the result or the signature"
                )
            try:
                bind_sizes(known, f"result {index + 1}", core, x.shape)
            except ValueError as error:
                raise in_context(context, error) from None
        return list(self._results)

    def _extract(
        self, special: _Specialization, outputs: Sequence[Tracer], scope: Scope, call: UserCall
    ) -> _Extraction:
        cores = [*self._operands, *self._validate_results(outputs, special.sizes)]
        call.is_in_user_code = False
        results = [xp.sum(x, ()) if self._is_summed else x for x in outputs]  # Widens integers.
        if scope.failures:
            status = fold_failures(create_success_status(), scope)
            results.append(status - 1 == xp.arange(len(call.sites), dtype="int32"))
        program, captured = special.trace.extract_program(
            special.inputs, [x.variable for x in results], hoists=False
        )
        if not call.captured.keys() >= set(captured):
            raise make_escape_error()
        arrays = [x for x in captured if not x.is_weak]
        numbers: dict[str, list[Variable]] = defaultdict(list)
        for x in captured:
            if x.is_weak:
                numbers[x.dtype].append(x)

        def run_program(*inputs: Tracer) -> list[Tracer]:
            values = dict(zip([*special.inputs, *arrays], inputs, strict=False))
            for own, vector in zip(numbers.values(), inputs[len(values) :], strict=True):
                values.update(zip(own, vector, strict=True))
            values = inline_program(program, [values[x] for x in program.inputs])
            return [values[x] for x in program.outputs]

        vectors = [Variable((len(own),), dtype) for dtype, own in numbers.items()]
        packed = trace_function(run_program, [*special.inputs, *arrays, *vectors])[0]
        traced = TracedFunction(packed, cores, len(outputs), self._is_summed)
        return _Extraction(traced, arrays, dict(numbers))

    def _inline(self, values: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Record a call from inside another vectorized function."""
        arrays, templates = list(map(to_tracer, values)), []
        try:
            self._validate_count(values)
            cores, sizes = self._match_shapes([x.shape for x in arrays])
        except (TypeError, ValueError) as error:
            raise in_context(self.name, error) from None

        def run_item(*items: Tracer) -> list[Tracer]:
            arguments = [_create_argument(x.validate(), None) for x in items]
            outputs, template = self._run_function(arguments, options)
            self._validate_results(outputs, sizes)
            templates.append(template)
            return [xp.asarray(x, copy=True) for x in outputs]

        outputs = map_leading_axes(run_item, arrays, list(map(len, cores)))
        if self._is_summed:
            rank = max(x.ndim - len(core) for x, core in zip(arrays, cores, strict=True))
            outputs = [x.sum(tuple(range(rank))) for x in outputs]
        return rebuild_tree(templates[0], iter(outputs))


def find_vectorized(function: object) -> Vectorized | None:
    """Return what `vectorize` made for `function`; not for a decorator that copied its fields."""
    found = getattr(function, "_vectorized", None)
    return found if isinstance(found, Vectorized) and found.wrapper is function else None


def _create_argument(variable: Variable, scope: Scope | None) -> Tracer:
    argument = Tracer(variable, scope)
    argument.storage = Storage([], None)
    return argument


def _find_device(plan: ProgramPlan, arrays: Sequence[Array]) -> object:
    return plan.backend.device(next(x for x in arrays if not isinstance(x, np.ndarray)))


def _name_arguments(function: Callable[..., Any], count: int) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = list(code.co_varnames[: code.co_argcount]) if code else []
    names = names[inspect.ismethod(function) :][:count]
    return names + [f"argument {index + 1}" for index in range(len(names), count)]
