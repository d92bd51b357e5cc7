"""The table of checks: where each applies, and the inputs that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..case import Case
from ..cases.edge_cases import EDGE_CASES
from ..execution import CaseExecution
from ..recipe import Recipe
from ..target import Target
from . import errors, gradients, numerics, results


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[CaseExecution], None]
    is_applicable: Callable[[Case, Target], bool] = lambda case, target: True
    #: Maps any recipe to one that is valid for the check.
    adapt_recipe: Callable[[Recipe], Recipe] = lambda recipe: recipe


def _make_regular_and_nonempty(recipe: Recipe) -> Recipe:
    return replace(
        recipe,
        regime="plain",
        batch=tuple(size or 2 for size in recipe.batch),
        n=recipe.n or 2,
        r=2 if recipe.r == 0 else recipe.r,
    )


def _make_differentiable(recipe: Recipe) -> Recipe:
    """Finite differences need a well-conditioned input in at least single precision."""
    if recipe.dtype in ("float16", "int32"):
        recipe = replace(recipe, dtype="float32")
    return replace(recipe, regime="plain")


CHECKS = (
    Check("values", results.check_values),
    Check(
        "structure", results.check_structure, lambda case, _: case.evaluate_invariants is not None
    ),
    Check("infer", results.check_infer),
    Check("device", results.check_device),
    Check(
        "unchanged", results.check_inputs_unchanged, lambda case, _: not case.is_creation_function
    ),
    Check("bad-input", errors.check_invalid_inputs, adapt_recipe=lambda _: Recipe("float32")),
    Check(
        "failure",
        errors.check_failure,
        lambda case, _: case.fault is not None,
        _make_regular_and_nonempty,
    ),
    Check(
        "gradient",
        gradients.check_gradients,
        lambda case, _: case.gradient is not None,
        _make_differentiable,
    ),
    Check(
        "numerics",
        numerics.check_edge_cases,
        lambda case, _: case.name in EDGE_CASES,
        lambda recipe: Recipe(
            "float32" if recipe.dtype == "float16" else recipe.dtype, batch=recipe.batch
        ),
    ),
    Check(
        "failed-gradient",
        gradients.check_failed_gradients,
        lambda case, _: case.fault is not None,
        lambda recipe: _make_differentiable(_make_regular_and_nonempty(recipe)),
    ),
    Check("lazy", results.check_lazy, lambda _, target: target.lazy),
)
