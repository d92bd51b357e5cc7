"""Runs a check on each input until one fails, and shrinks that input."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from random import Random

from hypothesis import Phase, find, settings
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

from .case import Case
from .cases import CASES
from .checks import CHECKS, Check
from .exceptions import reraise_interrupt
from .execution import CaseExecution
from .finding import Finding
from .recipe import Recipe
from .sampling import RecipeSampler
from .settings import DEFAULT_EXAMPLE_COUNT
from .target import Target

_MAX_SHRINK_EXAMPLE_COUNT = 100


@dataclass(frozen=True)
class Result:
    operator: str
    check: str
    #: The number of distinct inputs on which the check ran.
    examples: int
    #: None if the check passed.
    finding: Finding | None

    @property
    def name(self) -> str:
        return f"{self.operator}:{self.check}"


def select_checks(target: Target, pattern: str = "") -> dict[str, tuple[Case, Check]]:
    """Return the checks that apply to `target`, by each `operator:check` that matches `pattern`."""
    return {
        name: (case, check)
        for case in CASES.values()
        for check in CHECKS
        if check.is_applicable(case, target)
        and re.search(pattern, name := f"{case.name}:{check.name}")
    }


def run(
    target: Target,
    pattern: str = "",
    *,
    max_examples: int = DEFAULT_EXAMPLE_COUNT,
    seed: int = 0,
    recipe: Recipe | None = None,
) -> Iterator[Result]:
    """Yield the result of each check that matches `pattern`; with `recipe`, on that input only."""
    runner = Runner(target, max_examples, seed, recipe)
    for case, check in select_checks(target, pattern).values():
        yield runner.run_check(case, check)


@dataclass
class Runner:
    """Consecutive checks of one case share its inputs and the target's results for them."""

    target: Target
    max_examples: int
    seed: int
    recipe: Recipe | None
    _inputs: "_CaseInputs | None" = None

    def run_check(self, case: Case, check: Check, *, shrink: bool = True) -> Result:
        if self._inputs is None or self._inputs.sampler.case is not case:
            self._inputs = _CaseInputs(
                RecipeSampler(case, self.target), self.max_examples, self.seed
            )
        inputs, findings = self._inputs, dict[Recipe, Finding | None]()

        def get_finding(recipe: Recipe) -> Finding | None:
            recipe = check.adapt_recipe(recipe)
            if recipe not in findings:
                findings[recipe] = _run_on_input(check, inputs.get_execution(recipe))
            return findings[recipe]

        failing = next(filter(get_finding, [self.recipe] if self.recipe else inputs.recipes), None)
        if failing and shrink and not self.recipe:
            failing = inputs.shrink_recipe(failing, lambda recipe: bool(get_finding(recipe)))
        finding = get_finding(failing) if failing else None
        return Result(case.name, check.name, len(findings), finding)


def _run_on_input(check: Check, execution: CaseExecution) -> Finding | None:
    try:
        check.run(execution)
    except BaseException as error:
        reraise_interrupt(error)
        return Finding.from_error(execution, error)
    return None


class _CaseInputs:
    """The recipes of one case, which are drawn once for all its checks, and their executions."""

    def __init__(self, sampler: RecipeSampler, max_examples: int, seed: int) -> None:
        self.sampler, self._max_examples, self._seed = sampler, max_examples, seed
        self._executions: dict[Recipe, CaseExecution] = {}

    @cached_property
    def _random_recipes(self) -> list[Recipe]:
        recipes: list[Recipe] = []
        strategy = self.sampler.create_strategy()
        self._find_recipe(strategy, recipes.append, self._max_examples)
        return recipes

    @cached_property
    def recipes(self) -> list[Recipe]:
        recipes = self.sampler.list_fixed_recipes(self._seed)[: self._max_examples]
        if self._max_examples >= DEFAULT_EXAMPLE_COUNT:
            recipes += self.sampler.list_large_recipes(self._seed)
        return self._random_recipes + recipes

    def get_execution(self, recipe: Recipe) -> CaseExecution:
        if recipe not in self._executions:
            self._executions[recipe] = CaseExecution(self.sampler.target, self.sampler.case, recipe)
        return self._executions[recipe]

    def shrink_recipe(self, recipe: Recipe, is_failing: Callable[[Recipe], bool]) -> Recipe:
        if recipe in self._random_recipes:  # With the same seed, Hypothesis draws it again.
            strategy, max_examples = self.sampler.create_strategy(), self._max_examples
        else:
            strategy = self.sampler.create_shrinking_strategy(recipe)
            max_examples = _MAX_SHRINK_EXAMPLE_COUNT
        return self._find_recipe(strategy, is_failing, max_examples) or recipe

    def _find_recipe(
        self,
        strategy: SearchStrategy[Recipe],
        predicate: Callable[[Recipe], bool | None],
        max_examples: int,
    ) -> Recipe | None:
        """Return the simplest recipe for which `predicate` is true, if Hypothesis draws any."""
        phases = [Phase.generate, Phase.shrink]
        limits = settings(max_examples=max_examples, phases=phases, database=None, deadline=None)
        try:
            return find(
                strategy, lambda x: bool(predicate(x)), settings=limits, random=Random(self._seed)
            )
        except NoSuchExample:
            return None
