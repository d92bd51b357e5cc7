"""The recipes of a case: random ones that Hypothesis draws, and fixed ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from .case import Case
from .recipe import BROADCASTS, SIZES, Recipe
from .target import Target

FULL_PRECISION = ("float64", "float32", "complex128", "complex64")

#: Random draws may miss any of these. A short run takes a prefix, so they are in priority order.
FIXED_RECIPES = (
    Recipe("complex128", batch=(2, 3), broadcast="both", m=4, n=5, r=2, layout=1),
    Recipe("float32", batch=(3,), m=5, n=3, r=None, regime="degenerate", layout=2),
    Recipe("float64", m=9, n=9, r=2, regime="ill-conditioned", layout=3),
    Recipe("float64", batch=(0,), m=2, n=3),
    Recipe("complex64", batch=(3,), m=5, n=5, r=2, regime="huge"),
    Recipe("complex64", batch=(3,), m=5, n=5, r=2, regime="tiny"),
    Recipe("float64", batch=(3,), m=5, n=5, r=2, regime="huge"),
    Recipe("float64", batch=(3,), m=5, n=5, r=2, regime="tiny"),
    Recipe("float64", batch=(3,), m=5, n=5, r=2, regime="degenerate"),
    Recipe("float32", "complex64", batch=(3,), broadcast="first", m=5, n=5, r=2),
    Recipe("float16", m=2, n=2),
    Recipe("int32", batch=(3,), m=5, n=5, r=2),
    Recipe("float32", batch=(3,), m=0, n=0),
)


class RecipeSampler:
    def __init__(self, case: Case, target: Target) -> None:
        self.case, self.target = case, target
        self.dtypes = [dtype for dtype in case.dtypes if dtype in target.dtypes]
        self.dtypes = self.dtypes or [case.dtypes[0]]  # The checks then fail, as they must.
        #: The values of each field, in shrinking order.
        self.choices: dict[str, Sequence[Any]] = {
            "dtype": self.dtypes,
            "second_dtype": (*[None] * 2 * len(self.dtypes), *self.dtypes),
            "batch": ((), (2,), (1,), (3,), (9,), (2, 3), (2, 1, 2), (2, 0)),
            "broadcast": BROADCASTS,
            "m": SIZES,
            "n": SIZES,
            "r": (1, None, 2, 3, 5, 9, 0),
            "regime": case.regimes,
            "variant": range(len(case.variants)),
            "layout": range(8),
            "seed": range(1000),
        }

    def create_strategy(self) -> st.SearchStrategy[Recipe]:
        fields = {name: st.sampled_from(values) for name, values in self.choices.items()}
        return st.builds(Recipe, **fields).map(self._limit_size).map(self.adapt_recipe)

    def create_shrinking_strategy(self, recipe: Recipe) -> st.SearchStrategy[Recipe]:
        """Draw each field from its value in `recipe` and its two simplest values."""
        fields = {}
        for name, values in self.choices.items():
            simplest, value = list(values[:2]), getattr(recipe, name)
            if value in simplest:
                simplest = simplest[: simplest.index(value)]
            fields[name] = st.sampled_from([*simplest, value, value])
        return st.builds(Recipe, **fields).map(self.adapt_recipe)

    def list_fixed_recipes(self, seed: int) -> list[Recipe]:
        """Return `FIXED_RECIPES`, then a complex stack for each variant of the case."""
        variant_recipes = [FIXED_RECIPES[0]] * len(self.case.variants)
        recipes = map(self._limit_size, [*FIXED_RECIPES, *variant_recipes])
        return self._assign_variants(recipes, seed)

    def list_large_recipes(self, seed: int) -> list[Recipe]:
        return self._assign_variants(self.case.large_recipes, seed)

    def _assign_variants(self, recipes: Iterable[Recipe], seed: int) -> list[Recipe]:
        variant_count = len(self.case.variants)
        return [
            self.adapt_recipe(
                replace(recipe, variant=(seed + index) % variant_count, seed=100 * seed + index)
            )
            for index, recipe in enumerate(recipes)
        ]

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Replace the dtypes and the regime that the case or the target does not support."""
        dtype, second = recipe.dtype, recipe.second_dtype
        if dtype not in self.dtypes:
            narrower = "complex64" if dtype == "complex128" else "float32"
            dtype = narrower if narrower in self.dtypes else self.dtypes[0]
        if second not in self.dtypes or not self._can_mix(dtype, second):
            second = None
        # Condition and scale depend on a single dtype, and exceed the range of float16.
        is_extreme = recipe.regime not in ("plain", "degenerate")
        has_range = dtype in FULL_PRECISION or self.case.gradient is None
        is_supported = recipe.regime in self.case.regimes and has_range
        return replace(
            recipe,
            dtype=dtype,
            second_dtype=None if is_supported and is_extreme else second,
            regime=recipe.regime if is_supported else "plain",
        )

    def _limit_size(self, recipe: Recipe) -> Recipe:
        max_size = self.case.max_size
        return replace(recipe, m=min(recipe.m, max_size), n=min(recipe.n, max_size))

    def _can_mix(self, first: str, second: str | None) -> bool:
        if self.case.gradient is None:  # Operators that do no arithmetic promote nothing.
            return True
        are_floating = first in FULL_PRECISION and second in FULL_PRECISION
        return are_floating and np.result_type(first, second).name in self.dtypes
