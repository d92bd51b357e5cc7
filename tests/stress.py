"""Random shapes, layouts, schedules and values for the compiled kernels, under bounds checks.

Usage: python tests/stress.py INPUT_COUNT [SEED]

Compiling takes far longer than running, so each random problem runs on many inputs.
"""

import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from unittest import mock

import array_api_compat.numpy
import numpy as np
from calls import FLOATING, call, parts

import anyops
from anyops.backends.patched import Patched
from anyops.calls.declaration import declarations
from anyops.engine.cpu import dispatch, runners
from anyops.engine.kernels.schedule import Tuning
from anyops.registry.lookup import plans

PORTABLE = anyops.Backend(Patched(array_api_compat.numpy, linalg=None))
"""The reference, which shares no kernel with the engine or LAPACK."""

DTYPES = ("float32", "float64", "complex64", "complex128")
LAYOUTS = ("plain", "fortran", "transposed", "reversed", "strided", "unaligned", "record")
CORRUPTIONS = ("nan", "inf", "-inf", "zero", "subnormal", "pivots")
SAMPLE_COUNT = 5
INPUTS_PER_PROBLEM = 200


def store_with_layout(x, layout):
    """Return `x` in the middle of a read-only buffer that holds NaN around it."""
    if layout == "record":  # Its strides are no multiple of the item size.
        records = np.zeros(x.shape, [("padding", "u1"), ("x", x.dtype)])
        records["x"] = x
        return records["x"]
    to_stored, from_stored = {
        "fortran": (np.transpose,) * 2,
        "transposed": (lambda x: x.swapaxes(-1, -2 % x.ndim),) * 2,
        "reversed": (np.flip,) * 2,
        "strided": (lambda x: np.repeat(x, 2, axis=-1), lambda x: x[..., ::2]),
    }.get(layout, (np.asarray,) * 2)
    stored, offset = to_stored(x), 64 + (layout == "unaligned")
    buffer = b"\xff" * offset + stored.tobytes() + b"\xff" * 64
    return from_stored(np.frombuffer(buffer, x.dtype, stored.size, offset).reshape(stored.shape))


@contextmanager
def force_dispatch(tuning=None, vector_bytes=32):
    """Compile every stack with `tuning`, or else as the table does for this register width."""

    def clear_caches():
        plans.clear()
        runners.select_fused_body.cache_clear()

    choose = (lambda work: tuning) if tuning else dispatch._choose_tuning
    with (
        mock.patch.dict(os.environ, ANYOPS_CHECK_BOUNDS="1"),
        mock.patch.multiple(dispatch, _choose_tuning=choose, get_vector_bytes=lambda: vector_bytes),
    ):
        clear_caches()
        try:
            yield
        finally:
            clear_caches()


@dataclass
class Problem:
    """An operator or its pullback, and a few items from which its inputs are drawn."""

    name: str
    samples: list
    options: dict
    layouts: list
    is_pullback: bool = False
    shared_index: int | None = None
    """The operands before this one, or this one alone if it is not 0, are broadcast."""

    def list_shared(self):
        if self.shared_index is None:
            return []
        return range(len(self.samples) - 1) if self.shared_index == 0 else [self.shared_index]

    def select_items(self, picks):
        shared = self.list_shared()
        return [x[0] if i in shared else x[picks] for i, x in enumerate(self.samples)]

    def run(self, arrays):
        op = anyops.operators[self.name]
        stored = list(map(store_with_layout, arrays, self.layouts, strict=True))
        if not self.is_pullback:
            return [x for x in parts(op(*stored, **self.options)) if x is not None]
        result, pullback = anyops.vjp(op, *stored, **self.options)
        return [x for x in pullback(result) if x is not None]

    def run_reference(self, arrays):
        op = anyops.operators[self.name]
        operator = declarations[op].without_last_operand or declarations[op]
        operands, plan = operator.prepare(arrays, self.options)
        arrays = plan.enter(operands.arrays)
        results = PORTABLE.run(plan.task, *arrays) if plan.returned else ()
        if not self.is_pullback:
            return results
        needs_gradient = [x.dtype.kind != "i" for x in arrays]
        with mock.patch.object(dispatch, "_choose_tuning", return_value=None):
            return PORTABLE.pull_back(plan.task, needs_gradient, *results, *results, *arrays)


def draw_problem(random, name, n, dtype):
    columns = random.choice([1, 1, random.randint(2, 4), random.randint(1, 40), 130 + n % 9])
    samples, options = call(name, (SAMPLE_COUNT,), n, dtype, r=columns, seed=random.randrange(9))
    samples = list(samples)
    if name in ("lu_factor", "lu_unpack") and random.random() < 0.5:
        width = random.choice([1, random.randint(1, n)])  # Includes extreme aspect ratios.
        samples = [x[..., :width] for x in samples]
        if name == "lu_factor" and random.random() < 0.5:
            samples = [samples[0].mT]
    options = (anyops.operators[name].__kwdefaults__ or {}) | options
    for option, value in options.items():
        if option == "on_error":
            options[option] = "nan"
        elif isinstance(value, bool) and option not in ("vector", "return_intermediates"):
            options[option] = random.random() < 0.5
    if name == "lu_unpack" and not options["unpack_pivots"]:
        options["unpack_ludata"] = True
    if name in ("cholesky_solve", "cholesky_inverse") and options["upper"]:
        samples[0] = samples[0].conj().mT
    if name == "solve_triangular":  # Keeps a unit triangle well-conditioned.
        samples[0] = samples[0] / 2
    layouts = [random.choice(("plain", random.choice(LAYOUTS))) for _ in samples]
    problem = Problem(name, samples, options, layouts, is_pullback=random.random() < 0.3)
    if len(samples) > 1 and name != "lu_unpack" and not problem.is_pullback:
        problem.shared_index = random.choice([None, None, None, 0, len(samples) - 1])
    return problem


def draw_tuning(random, n):
    """Return any valid tuning, whether or not the dispatch table would choose it."""
    lane_count = random.choice([2, 4, 8, 16])
    widths = random.choice([(2,), (4,), (3,), (8, 2), (16, 4), (6, 3)])
    if n <= 5 and random.random() < 0.3:
        return Tuning(lane_count, lanes_along_rows=random.random() < 0.4, unrolls=True)
    return Tuning(
        lane_count,
        lanes_along_rows=random.random() < 0.6,
        accumulator_count=random.choice([4, 8, 12]),
        panel_widths=widths,
    )


def assert_close(actual, expected):
    for own, other in zip(actual, expected, strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        precision = np.finfo(own.dtype).eps if own.dtype.kind in "fc" else 0
        bound = 2000 * precision * max(np.abs(other).max(initial=0), 1)
        assert np.abs(own - other).max(initial=0) <= bound


def corrupt_item(random, problem, arrays, index):
    """Corrupt one item in place. Returns the corruption, and a pivot's value if it is invalid."""
    corruption = random.choice(CORRUPTIONS)
    operand = len(arrays) - 1 if problem.shared_index == 0 else 0
    item = arrays[operand][index]
    if corruption == "pivots" and len(arrays) > 1 and arrays[1].dtype.kind == "i" and not operand:
        step = random.randrange(arrays[1].shape[-1])
        value = random.choice(
            [random.randint(-(2**31), 2**31 - 1), random.randint(-1, len(item) + 1)]
        )
        arrays[1][(*index, step)] = value
        is_invalid = not step < value <= len(item) and problem.options.get("unpack_pivots", True)
        return corruption, value if is_invalid else None
    if corruption in ("zero", "pivots"):
        item[...] = 0
    else:
        value = np.finfo(item.dtype).tiny / 4 if corruption == "subnormal" else float(corruption)
        item[tuple(map(random.randrange, item.shape))] = value
    return corruption, None


def check_problem(random, problem, item_count, input_count):
    """Run on `input_count` inputs, of which every other one has a corrupted item."""
    expected = problem.run_reference(problem.select_items(np.arange(SAMPLE_COUNT)))
    rng, has_two_axes = np.random.default_rng(random.randrange(1000)), random.random() < 0.2
    for round_index in range(input_count // 2):
        size = item_count + random.randrange(min(item_count, 17))
        picks = rng.integers(SAMPLE_COUNT, size=(2, size // 2 + 1) if has_two_axes else size)
        arrays = problem.select_items(picks)
        clean = problem.run(arrays)
        assert_close(clean, [x[picks] for x in expected])

        index = tuple(map(random.randrange, picks.shape))
        corruption, invalid_pivot = corrupt_item(random, problem, arrays, index)
        try:
            corrupted = problem.run(arrays)
        except ValueError as error:
            assert f"holds {invalid_pivot}" in str(error)  # noqa: PT017
            continue
        assert invalid_pivot is None
        is_other = np.ones(picks.shape, bool)
        is_other[index] = False
        before, after = ([x[is_other] for x in outputs] for outputs in (clean, corrupted))
        if corruption == "subnormal":  # LAPACK's route leaves such a stack to the portable kernel.
            assert_close(after, before)
        else:
            assert all(map(np.array_equal, after, before, strict=True))
        # Pivoting around NaN is arbitrary, and the reference is slow.
        is_comparable = problem.name != "lu_factor" and not problem.is_pullback
        if corruption in ("nan", "zero") and is_comparable and round_index < 8:
            shared = problem.list_shared()
            item = [x if i in shared else x[index] for i, x in enumerate(arrays)]
            for own, other in zip(corrupted, problem.run_reference(item), strict=True):
                assert np.isfinite(own[index]).all() == np.isfinite(other).all()


def check_indices(random):
    rows = random.choice([1, 3, 51, 700, 100_000]) + random.randrange(9)
    cols = 400_000 // rows + random.randrange(9)
    offset = random.choice([random.randint(-3, 3), random.randint(-rows - 1, cols + 1)])
    name, dtype = random.choice(["triu_indices", "tril_indices"]), random.choice(["i4", "u4", "i8"])
    indices = anyops.operators[name](rows, col=cols, offset=offset, dtype=np.dtype(dtype))
    np.testing.assert_array_equal(indices, getattr(np, name)(rows, offset, cols))


def check_random_problem(seed, input_count=INPUTS_PER_PROBLEM):
    random = Random(seed)
    # Singular vectors have no error bound for a comparison; test_spectra.py checks residuals.
    name, dtype = random.choice([x for x in FLOATING if x != "svd"]), random.choice(DTYPES)
    is_large = random.random() < 0.04
    n = random.randint(38, 230) if is_large else random.randint(1, random.choice([9, 37]))
    problem = draw_problem(random, name, n, dtype)
    tuning = draw_tuning(random, n) if random.random() < 0.5 else None
    if tuning and tuning.unrolls and problem.samples[-1].shape[-1] > 5:
        tuning = None
    # Above the limit of the LAPACK shortcuts, which compile nothing.
    item_count = 8 if is_large else min(4100 // n**2, 128) + (16 if tuning else 32)
    if not tuning and n <= 6 and problem.samples[-1].shape[-1] <= 6:
        item_count += 8192 // n**2
    try:
        with force_dispatch(tuning, random.choice([32, 64])), np.errstate(all="ignore"):
            check_problem(random, problem, item_count, input_count)
        check_indices(random)
    except BaseException as error:
        shapes = [x.shape[1:] for x in problem.samples]
        error.add_note(f"seed {seed}: {name} {dtype} {shapes} {tuning} {problem.options}")
        error.add_note(f"{problem.layouts} {problem.is_pullback=} {problem.shared_index=}")
        raise


if __name__ == "__main__":
    total, first_seed = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    problem_count = -(-total // INPUTS_PER_PROBLEM)
    for seed in range(first_seed, first_seed + problem_count):
        check_random_problem(seed)
    print(f"{problem_count * INPUTS_PER_PROBLEM} inputs of {problem_count} problems passed")
