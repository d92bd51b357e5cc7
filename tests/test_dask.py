"""Laziness, chunking rules and the tiled kernels."""

import dask
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
from calls import FLOATING, UNTILED, call, dense, parts
from dask.callbacks import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, run_python

import anyops
from anyops.chunked import tiled_cholesky


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


def _never(*args, **options):
    raise AssertionError("building the graph computed something")


def tiled():
    return dask.config.set({"array.chunk-size": 64})


def computed(result):
    return dask.compute(*parts(result))


@st.composite
def chunkings(draw, shape):
    def axis(size):
        cuts = sorted(draw(st.lists(st.integers(0, size), max_size=2)))
        return tuple(np.diff([0, *cuts, size]).tolist())

    return tuple(map(axis, shape))


@pytest.mark.parametrize("name", FLOATING)
@settings(max_examples=8)
@given(data=st.data(), limit=st.sampled_from([64, 600, 2**27]), batch=st.sampled_from([(), (3,)]))
def test_any_chunking_gives_numpys_values_and_gradients(name, data, limit, batch):
    dtype = data.draw(st.sampled_from(["float64", "complex128"]))
    op, (arrays, options) = anyops.operators[name], call(name, batch, 5, dtype)
    limit = max(limit, 600) if name in UNTILED else limit
    if name == "lu_factor":
        arrays = [arrays[0][..., : data.draw(st.integers(2, 5)), : data.draw(st.integers(2, 5))]]
    elif len(arrays) == 2 and name != "lu_unpack" and data.draw(st.booleans()):
        arrays = [arrays[0], np.stack([arrays[1]] * 2)]
    for flag in {"adjoint", "return_intermediates"}.intersection(op.__kwdefaults__ or ()):
        options[flag] = data.draw(st.booleans())
    expected, pull_expected = anyops.vjp(op, *arrays, **options)
    cotangent = expected
    lazy = [da.from_array(x, data.draw(chunkings(x.shape))) for x in arrays]
    with dask.config.set({"array.chunk-size": limit, "scheduler": _never}):
        result, pullback = anyops.vjp(op, *lazy, **options)
        gradients = pullback(cotangent)
    assert_close(computed(result), expected, 1e-10)
    assert_close(computed(gradients), pull_expected(cotangent), 1e-9)
    assert [x.dtype for x in parts(result)] == [x.dtype for x in parts(expected)]


@pytest.mark.parametrize("name", FLOATING)
@pytest.mark.parametrize("limit", [64, 2**27])
def test_unknown_batch_sizes(name, limit):
    op, (arrays, options) = anyops.operators[name], call(name, (6,), 4)
    limit = max(limit, 128) if name in UNTILED else limit
    keep = np.array([True, False, False, False, True, True])
    lazy = [da.from_array(x, 2)[da.from_array(keep, 2)] for x in arrays]
    expected, pull_expected = anyops.vjp(op, *(x[keep] for x in arrays), **options)
    with dask.config.set({"array.chunk-size": limit, "scheduler": _never}):
        result, pullback = anyops.vjp(op, *lazy, **options)
        gradients = pullback(result)
    assert_close(computed(result), expected, 1e-10)
    assert_close(computed(gradients), pull_expected(expected), 1e-9)


def test_unknown_sizes_that_cannot_work():
    x = da.from_array(np.array([np.eye(2), -np.eye(2)]), (1, 2, 2))
    with pytest.raises(ValueError, match=r"^inv: .* Call a\.compute_chunk_sizes\(\) first"):
        anyops.inv(x[0][x[0, 0] > -1])
    with pytest.raises(anyops.NotPositiveDefiniteError, match="a matrix of x") as caught:
        anyops.cholesky(x[x[:, 0, 0] != 0]).compute()
    assert caught.value.index is None
    y = da.ones((4, 2, 2), chunks=2)
    some, every = (y[da.from_array(np.array([1, flag, 1, 1], bool), 2)] for flag in (0, 1))
    with pytest.raises(ValueError, match="chunks that go together"):
        anyops.matmul(some, every).compute()


def test_what_is_merged_and_what_is_kept():
    x = da.ones((10, 4, 4), chunks=((6, 4), 2, 2))
    assert anyops.cholesky(x).chunks == ((6, 4), (4,), (4,))
    with dask.config.set({"array.chunk-size": 4 * 4 * 8 * 4}):
        assert anyops.cholesky(x).chunks == ((3, 3, 4), (4,), (4,))
        assert anyops.cholesky(x.rechunk({1: 4, 2: 4})).chunks == ((6, 4), (4,), (4,))
    with tiled():
        assert anyops.cholesky(x).chunks == x.chunks
    assert anyops.matmul(x, np.ones((4, 3))).chunks == ((6, 4), (2, 2), (3,))
    assert anyops.logical_not(x).chunks == x.chunks


@pytest.mark.parametrize("limit", [16, 2**27])
def test_index_is_in_the_whole_array(limit):
    x = np.tile(np.eye(2), (4, 6, 1, 1))
    x[3, 4] = 0
    lazy, pivots = da.from_array(x, (2, 3, 1, 1)), np.tile([1, 2], (4, 6, 1))
    pivots[2, 5, 1] = 7
    with dask.config.set({"array.chunk-size": limit}):
        failing = (
            anyops.cholesky(lazy),
            anyops.inv(lazy),
            anyops.solve(lazy, da.ones((2, 4), chunks=2)),
        )
        unpacked = anyops.lu_unpack(lazy, da.from_array(pivots, 2))
    for result in failing:
        with pytest.raises(np.linalg.LinAlgError) as caught:
            result.compute()
        assert caught.value.index == (3, 4)
    with pytest.raises(ValueError, match=r"pivots\[2, 5, 1\] holds 7"):
        unpacked.P.compute()


def test_tiled_lu_pivots_over_whole_columns():
    eye = np.eye(2)
    with tiled():
        x = anyops.solve(da.from_array(np.block([[1e-20 * eye, eye], [eye, eye]]), 2), [1, 1, 2, 2])
    assert_close(x, np.ones(4))


@pytest.mark.parametrize("name", [name for name in FLOATING if name not in UNTILED])
def test_no_task_holds_a_whole_tiled_matrix(name):
    arrays, options = call(name, (), 24)
    sizes = []
    with dask.config.set({"array.chunk-size": 2000}):
        lazy = [da.from_array(x, 8) for x in arrays]
        result, pullback = anyops.vjp(anyops.operators[name], *lazy, **options)
        everything = (*parts(result), *(x for x in pullback(result) if x is not None))
    with Callback(
        posttask=lambda key, value, *_: sizes.extend(getattr(x, "size", 0) for x in parts(value))
    ):
        dask.persist(*everything)
    assert 0 < max(sizes) <= 24 * 24 // 2


def test_graph_of_a_large_solve_is_small():
    a = da.ones((44_000, 44_000))
    assert len(anyops.solve(a, np.ones(len(a))).dask) < 30_000


def test_tiled_lu_creates_no_large_or_shared_chunks():
    outputs = {}
    with dask.config.set({"array.chunk-size": 160 * 40 * 8}):
        lu, _ = anyops.lu_factor(da.random.default_rng(0).random((160, 160), chunks=40))
    with Callback(posttask=lambda key, value, *_: outputs.update({key: parts(value)})):
        lu.persist(optimize_graph=False)
    assert max(np.size(x) for arrays in outputs.values() for x in arrays) == 40 * 40
    # After a transfer, an array that a task passed on would keep its whole tuple in memory.
    steps = ("lu_factor-factor", "lu_factor-update", "lu_factor-offset")
    arrays = [x for key, value in outputs.items() if key[0].startswith(steps) for x in value]
    assert len(set(map(id, arrays))) == len(arrays) > 16 * 16


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("max_jitter", [0, 1e-6, 1e-4, 1])
def test_tiled_jitter_is_the_first_that_suffices(dtype, max_jitter):
    deficits = 0.3 * 10.0 ** np.arange(-5 if dtype == "float32" else -10, 2)[:, None, None]
    x = np.concatenate(
        [
            [np.eye(2), np.full((2, 2), np.nan)],
            1 + deficits * (1 - np.eye(2)),
            [[2, 0], [0, 1e-30]] + deficits**0.5 * (1 - np.eye(2)),  # Needs the second sequence.
        ]
    ).astype(dtype)
    options = {"max_jitter": max_jitter, "on_error": "nan"}
    with dask.config.set({"array.chunk-size": 8}):
        result = anyops.cholesky_jitter(da.from_array(x, (-1, 1, 1)), **options)
    expected, (factor, jitter) = anyops.cholesky_jitter(x, **options), computed(result)
    np.testing.assert_array_equal(jitter, expected.jitter, strict=True)
    assert_close(factor, expected.factor, 1e-4 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize(("entry", "attempt_count"), [(0, 1), (1, 2), (1 + 3e-7, 6), (np.nan, 6)])
def test_tiled_jitter_factors_only_as_often_as_needed(monkeypatch, entry, attempt_count):
    factor_tile, tiles = tiled_cholesky._factor, []

    def _factor(backend, tile):
        tiles.append(tile)
        return factor_tile(backend, tile)

    monkeypatch.setattr(tiled_cholesky, "_factor", _factor)
    with dask.config.set({"array.chunk-size": 8}):
        x = da.from_array(np.array([[1.0, entry], [entry, 1]]), 1)
        computed(anyops.cholesky_jitter(x, on_error="nan"))
    assert len(tiles) == 2 * attempt_count


def test_query_planning_runs_stacks_and_refuses_the_rest():
    run_python("""
        import dask
        dask.config.set({"array.query-planning": True, "scheduler": "sync"})
        import dask.array as da, numpy as np, pytest, anyops

        a = np.random.default_rng(0).integers(9, size=(6, 4, 4)) + 40 * np.eye(4, dtype=int)
        lazy, b = da.from_array(a, 2), np.ones((6, 4, 1))
        total = anyops.vectorize("(n,n),(n,r)->(n,r)", reduction="sum")(anyops.solve)
        for function in anyops.solve, total, lambda a, b: anyops.lstsq(a, b).solution:
            np.testing.assert_allclose(function(lazy, b).compute(), function(a, b))
        gradients = [anyops.vjp(anyops.solve, x, b)[1](b)[0] for x in (lazy, a)]
        np.testing.assert_allclose(gradients[0].compute(), gradients[1])
        with pytest.raises(NotImplementedError):
            anyops.vjp(anyops.solve, lazy[0], b)[1](b)
        with (
            dask.config.set({"array.chunk-size": 64}),
            pytest.raises(NotImplementedError, match=r"^inv: .*array\\.query-planning"),
        ):
            anyops.inv(lazy)
    """)


def test_shared_work_is_done_once():
    class Counting(anyops.Backend):
        factored = 0

        def lu_factor(self, x):
            Counting.factored += 1
            return super().lu_factor(x)

    a = da.from_array(call("inv", ())[0][0])
    anyops.register_backend("numpy", Counting)
    try:
        computed(anyops.lu_factor(a))
        anyops.solve(a, da.ones((8, 3, 2), chunks=(1, 3, 1))).compute()
    finally:
        anyops.register_backend("numpy", None)
    assert Counting.factored == 2


def test_keys_follow_the_call():
    x = da.ones((4, 2, 2), chunks=2)
    variants = {}, {"upper": True}, {"rtol": 0.1}, {"on_error": "nan"}
    for limit in 16, 2**27:
        with dask.config.set({"array.chunk-size": limit}):
            names = [anyops.cholesky(x, **options).name for options in variants * 2]
        assert names[:4] == names[4:]
        assert len(set(names)) == 4
    assert names[0].startswith("cholesky-")


def test_chunks_of_another_backend():
    (a, b), _ = call("solve", (4,))
    lazy = da.from_array(a, (2, 3, 3)).map_blocks(jnp.asarray, meta=np.empty((0, 0, 0)))
    chunk = anyops.solve(lazy, b).to_delayed().ravel()[1].compute()
    assert isinstance(chunk, jnp.ndarray)
    assert_close(chunk, np.linalg.solve(a, b)[2:])


def test_chunks_that_belie_their_array():
    masked = da.ma.masked_equal(da.eye(2), 0)
    with pytest.raises(TypeError, match="has masked entries"):
        anyops.inv(masked).compute()
    x = dense(np.random.default_rng(0), (600, 2, 2))
    integers = da.from_array(x).map_blocks(lambda x: np.ones(x.shape, int), dtype=float)
    assert_close(anyops.matmul(integers, x), np.ones((2, 2)) @ x)


def test_integer_products_keep_their_dtype():
    x = da.ones((4, 4), dtype="int8", chunks=2)
    with dask.config.set({"array.chunk-size": 4}):
        np.testing.assert_array_equal(
            anyops.matmul(x, x).compute(), np.full((4, 4), 4, "int8"), strict=True
        )


def test_indices_are_exact_past_two_to_the_53():
    n = 10**9
    size = n * (n + 1) // 2
    indices = anyops.triu_indices(n, xp=da, chunks=size - 4)
    assert indices.shape == (2, size)
    assert (indices.blocks[:, 1].compute() - n).tolist() == [[-3, -2, -2, -1], [-1, -2, -1, -1]]


@pytest.mark.parametrize("name", ["fusion_squared_mat_sub", "cholesky_solve", "lu_solve"])
@pytest.mark.parametrize("chunks", [(1, 0), (0, 1)])
def test_broadcast_axis_with_empty_chunks(name, chunks):
    op, arrays = anyops.operators[name], (*call(name, (1,))[0][:-1], call(name, (4,))[0][-1])
    lazy = [da.from_array(x, (chunks if len(x) == 1 else 2, *x.shape[1:])) for x in arrays]
    result, expected = anyops.vjp(op, *arrays)
    assert_close(computed(anyops.vjp(op, *lazy)[1](result)), expected(result))


def test_empty_matrix_in_several_chunks():
    assert anyops.inv(da.ones((0, 0), chunks=((0, 0), (0, 0)))).compute().shape == (0, 0)
