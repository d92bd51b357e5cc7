"""`infer` against real calls, and the triangle's closed form against counting."""

import dask.array as da
import numpy as np
import pytest
from calls import FLOATING, LOGICAL, call, parts
from hypothesis import given, settings
from hypothesis import strategies as st

import anyops
from anyops import Spec


@pytest.mark.parametrize("name", FLOATING + LOGICAL)
@settings(max_examples=40)
@given(data=st.data())
def test_infer_gives_the_real_result_or_the_real_error(name, data):
    op, options = anyops.operators[name], dict(call(name)[1])
    for option, default in (op.__kwdefaults__ or {}).items():
        if isinstance(default, bool):
            options[option] = data.draw(st.booleans(), label=option)
        elif option == "on_error":
            options[option] = "nan"
    batch = data.draw(st.lists(st.integers(0, 2), max_size=2))
    arrays = []
    for x in call(name, tuple(batch), data.draw(st.integers(0, 3)))[0]:
        kinds = (
            ["int64"]
            if x.dtype.kind == "i"
            else ["bool", "int8", "float16", "float32", "complex128"]
        )
        cut = data.draw(st.sampled_from([(), (), (), (slice(1),), (..., slice(1)), (None,)]))
        arrays.append(x[cut].astype(data.draw(st.sampled_from(kinds))))
    specs = [Spec(x.shape, x.dtype.name) for x in arrays]

    def outcome(function):
        try:
            result = function()
        except ValueError as error:
            return str(error)
        return type(result) if isinstance(result, tuple) else None, [
            x if x is None or isinstance(x, Spec) else Spec(x.shape, x.dtype.name)
            for x in parts(result)
        ]

    real = outcome(lambda: op(*arrays, **options))
    if "must lie in" not in real:  # The one error that needs the data.
        assert outcome(lambda: anyops.infer(op, *specs, **options)) == real


def test_unknown_sizes():
    a, b = Spec((None, 1, None, 4), "float32"), Spec((5, None, None, 2), "float64")
    assert anyops.infer(anyops.solve, a, b) == Spec((5, None, 4, 2), "float64")
    assert anyops.infer(anyops.lu_factor, a).pivots == Spec((None, 1, None), "int32")
    stack = da.ones((4, 3, 3))
    assert anyops.infer(anyops.cholesky_logdet, stack[stack[:, 0, 0] > 0]).shape == (None,)


@given(st.integers(0, 9), st.integers(0, 9), st.integers(-11, 11), st.booleans(), st.integers(1, 9))
def test_indices_are_numpys(rows, cols, offset, upper, chunks):
    name = "triu_indices" if upper else "tril_indices"
    op, expected = anyops.operators[name], np.array(getattr(np, name)(rows, offset, cols))
    options = {"col": cols, "offset": np.int8(offset)}
    np.testing.assert_array_equal(op(rows, **options), expected, strict=True)
    lazy = op(rows, **options, xp=da, chunks=chunks)
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected, strict=True)
    assert anyops.infer(op, rows, **options) == Spec(expected.shape, "int64")


@pytest.mark.parametrize("name", ["triu_indices", "tril_indices"])
@pytest.mark.parametrize(
    ("rows", "cols", "offset"), [(701, 701, 0), (1500, 400, -300), (400, 1500, 300)]
)
def test_many_indices(name, rows, cols, offset):
    result = anyops.operators[name](rows, col=cols, offset=offset, dtype="int16")
    np.testing.assert_array_equal(result, getattr(np, name)(rows, offset, cols))


def test_offsets_beyond_any_dtype():
    assert anyops.triu_indices(2, offset=-(10**30)).shape == (2, 4)
    assert anyops.tril_indices(2, offset=np.uint64(2**64 - 1)).shape == (2, 4)
