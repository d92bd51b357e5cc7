"""A declared operator, which validates its calls and caches their plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

from anyops.calls.plan import Plan
from anyops.core.declaration import OperatorSpec, calls_by_name, functions_by_name
from anyops.core.labels import get_labeled_axes, validate_operand_labels
from anyops.core.shapes import Spec
from anyops.frameworks.torch.detection import get_dynamo_entry
from anyops.registry.lookup import plans
from anyops.registry.operands import Operands, collect_operands
from anyops.tracing.functions.conversion import to_tracer
from anyops.tracing.tracer import Tracer

_MAX_PLANS = 1024


class Declaration(Protocol):
    @property
    def name(self) -> str: ...

    def infer(self, *args: Any, **options: Any) -> Any: ...


declarations: dict[Callable[..., Any], Declaration] = {}
"""The declaration behind each public function."""


def public[F: Callable[..., Any]](declaration: Declaration) -> Callable[[F], F]:
    """Mark the function that gives an operator its signature and its docstring."""

    def register(function: F) -> F:
        declarations[function], functions_by_name[function.__name__] = declaration, function
        return function

    return register


def in_context(operator: str, error: TypeError | ValueError) -> Exception:
    """The error of a rule, as users see it."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{operator}: {error}")


def store_plan(key: object, plan: object) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan


def _is_captured_array(x: object) -> bool:
    return type(x) is not Tracer and hasattr(x, "dtype")


@dataclass(frozen=True, eq=False)
class Operator(OperatorSpec):
    def __post_init__(self) -> None:
        calls_by_name[self.name] = self._call_by_count if self.without_last_operand else self

    def _call_by_count(self, *values: Any, **options: Any) -> Any:
        is_complete = len(values) == len(self.operands)
        return cast(Operator, self if is_complete else self.without_last_operand)(
            *values, **options
        )

    def __call__(self, *values: Any, **options: Any) -> Any:
        if untraced := get_dynamo_entry():
            return untraced(self.name, *values, **options)
        if (plan := self._find_plan(values, options)[1]) is not None:
            return plan.call(values)
        if Tracer in map(type, values) and any(map(_is_captured_array, values)):
            return self(*(to_tracer(x) if _is_captured_array(x) else x for x in values), **options)
        arrays, plan = self.get_plan(values, options)
        return plan.call(arrays)

    def get_plan(
        self, values: Sequence[Any], options: dict[str, Any]
    ) -> tuple[Sequence[Any], Plan]:
        """Return the operands as arrays and their plan, which is cached if it is reusable."""
        key, plan = self._find_plan(values, options)
        if plan is not None:
            return values, plan
        operands, plan = self.prepare(values, options)
        if key is not None and plan.is_reusable_for(values, operands):
            store_plan(key, plan)
        return operands.arrays, plan

    def _find_plan(
        self, values: Sequence[Any], options: dict[str, Any]
    ) -> tuple[object, Plan | None]:
        key: tuple[object, ...] = (self, *options, *options.values())
        try:
            for x in values:
                key += (type(x), x.shape, x.dtype)
            return key, plans.get(key)
        except (AttributeError, RuntimeError, TypeError):  # No shape, or symbolic sizes.
            return None, None

    def prepare(
        self, values: Sequence[Any], options: dict[str, Any], *, allow_specs: bool = False
    ) -> tuple[Operands, Plan]:
        """Validate a call. Nothing is computed or converted to another library yet."""
        try:
            if not allow_specs and any(isinstance(value, Spec) for value in values):
                raise TypeError("a Spec has no data. Pass it to anyops.infer")
            operands = collect_operands(self.operands, values)
            plan = Plan(self, operands, options)
            labeled_axes = list(map(get_labeled_axes, self.operands, values))
            if any(labeled_axes):
                index = self.pivots_index
                pivots = None if index is None else (index, operands.arrays[index])
                by_name = dict(zip(self.operands, labeled_axes, strict=True))
                validate_operand_labels(by_name, plan.axes, plan.options, pivots)
            return operands, plan
        except (TypeError, ValueError) as error:
            raise in_context(self.name, error) from None

    def infer(self, *values: Any, **options: Any) -> Any:
        plan = self.prepare(values, options, allow_specs=True)[1]
        return plan.pack([Spec(shape, dtype) for shape, dtype in plan.results])
