"""Axes that an operator pairs by position must not have labels that disagree."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from calls import FLOATING, LOGICAL, call
from support import assert_close

import anyops

ROWS, COLUMNS = list("abc"), list("xyz")
MULTI_OPERAND = [name for name in FLOATING + LOGICAL if len(call(name)[0]) > 1]


def label_matrix(x, rows, columns):
    if x.ndim == 2:
        return pd.DataFrame(x, rows, columns)
    return xr.DataArray(x, {"row": rows, "column": columns}, ("batch", "row", "column"))


def test_error_names_the_axes_and_their_labels():
    a = pd.DataFrame(np.diag([4, 1]), index=["a", "b"], columns=["a", "b"])
    b = pd.Series({"b": 1, "a": 4})
    message = r"^solve: .*axis 0 of a has \['a', 'b'\] .* axis 0 of b, which has \['b', 'a'\]"
    with pytest.raises(ValueError, match=message):
        anyops.solve(a, b)
    assert_close(anyops.solve(a, b.reindex(a.index)), [1, 1])


@pytest.mark.parametrize("batch", [(), (2000,)])
@pytest.mark.parametrize(
    ("name", "options", "paired_labels"),
    [
        ("solve", {}, ROWS),
        ("solve_triangular", {"upper": True}, ROWS),
        ("solve_triangular", {"upper": False}, ROWS),
        ("solve_triangular", {"upper": True, "adjoint": True}, COLUMNS),
        ("cholesky_solve", {}, ROWS),
        ("cholesky_solve", {"upper": True}, COLUMNS),
        ("lu_solve", {}, ROWS),
        ("lu_solve", {"adjoint": True}, COLUMNS),
        ("matmul", {}, COLUMNS),
        ("fusion_squared_mat_sub", {}, COLUMNS),
    ],
)
def test_rows_of_the_last_operand(name, options, paired_labels, batch):
    op, (first, *middle, last) = anyops.operators[name], call(name, batch)[0]

    def compute(rows):
        operands = label_matrix(first, ROWS, COLUMNS), *middle, label_matrix(last, rows, [7, 8])
        return op(*operands, **options)

    expected = op(first, *middle, last, **options)
    assert_close(compute(paired_labels), expected)
    assert_close(compute(pd.RangeIndex(3)), expected)
    for rows in paired_labels[::-1], COLUMNS if paired_labels == ROWS else ROWS:
        with pytest.raises(ValueError, match=rf"^{name}: the labels disagree"):
            compute(rows)


def test_rows_of_lu_may_be_labeled_in_pivoted_order():
    a = np.array([[0, 0, 1.0], [2, 0, 0], [0, 4, 0]])
    (lu, pivots), b = anyops.lu_factor(a), pd.Series([1.0, 2, 4], ROWS)
    for rows in ROWS, list("bca"):
        operands = pd.DataFrame(lu, rows), pd.Series(pivots, [1, 2, 3]), b
        assert_close(anyops.lu_solve(*operands), [1, 1, 1])
    with pytest.raises(ValueError, match="the labels disagree"):
        anyops.lu_solve(pd.DataFrame(lu, list("cab")), pivots, b)


def test_lu_unpack_grad_pairs_no_rows_with_columns():
    arrays = call("lu_unpack_grad", ())[0]
    frames = [pd.DataFrame(x, ROWS, COLUMNS) for x in arrays]
    assert_close(anyops.lu_unpack_grad(*frames), anyops.lu_unpack_grad(*arrays))


@pytest.mark.parametrize("size", [2, 45])
@pytest.mark.parametrize("name", MULTI_OPERAND)
def test_batch_axes_by_name_and_by_coordinate(name, size):
    op, (arrays, options) = anyops.operators[name], call(name, (size, size))
    *others, last = [
        xr.DataArray(x, {"lat": np.arange(size) / 2}, ("lat", "lon", "dim_2", "dim_3")[: x.ndim])
        for x in arrays
    ]
    for operand in last, last.drop_vars("lat"), xr.DataArray(last.data), last.variable:
        assert_close(op(*others, operand, **options), op(*arrays, **options))
    for operand, message in (
        (last.transpose("lon", "lat", ...), r"axis 0 \('lat'\) of .* axis 0 \('lon'\) of"),
        (last[::-1], r"axis 0 \('lat'\) of \w+ has \[0\.0, 0\.5"),
    ):
        with pytest.raises(ValueError, match=rf"^{name}: the labels disagree: {message}"):
            op(*others, operand, **options)


def test_broadcast_axes_and_names_of_matrix_axes_may_differ():
    a = xr.DataArray(np.eye(2)[None], {"model": [9]}, ("model", "row", "column"))
    b = xr.DataArray(np.ones((3, 2)), {"time": [1, 2, 3]}, ("time", "feature"))
    assert_close(anyops.solve(a, b, vector=True), np.ones((3, 2)))


def test_batch_dim_cannot_be_a_paired_matrix_axis():
    a = xr.DataArray([np.eye(2)] * 2, dims=("time", "row", "column"))
    b = xr.DataArray(np.ones((2, 2)), dims=("time", "row"))
    with pytest.raises(ValueError, match="'time' is a batch axis of a"):
        anyops.solve(a, b)
    assert_close(anyops.solve(a, b, vector=True), np.ones((2, 2)))


def test_elementwise_operator_pairs_a_series_with_the_columns():
    frame = pd.DataFrame(np.eye(3), ROWS, COLUMNS)
    assert_close(anyops.logical_and(frame, pd.Series(1, COLUMNS)), np.eye(3, dtype=bool))
    with pytest.raises(ValueError, match=r"axis 1 of x .* axis 0 of y"):
        anyops.logical_and(frame, pd.Series(1, ROWS))


def test_items_of_a_list():
    rows = [pd.Series({"a": 1, "b": 0}), pd.Series({"b": 1, "a": 0})]
    with pytest.raises(ValueError, match=r"axis 0 of a\[0\] .* axis 0 of a\[1\]"):
        anyops.inv(rows)
    with pytest.raises(ValueError, match=r"axis 1 of x .* axis 0 of y"):
        anyops.matmul(rows[:1], rows[1])
    assert_close(anyops.inv([rows[0], rows[1].sort_index()]), np.eye(2))


def test_cotangents():
    x, y = pd.DataFrame(np.eye(3), ROWS), pd.DataFrame(np.eye(3), columns=COLUMNS)
    cotangent = pd.DataFrame(np.eye(3), ROWS, COLUMNS)
    pullback = anyops.vjp(anyops.matmul, x, y)[1]
    assert_close(pullback(cotangent), (np.eye(3), np.eye(3)))
    for reordered in cotangent[::-1], cotangent[COLUMNS[::-1]]:
        with pytest.raises(ValueError, match=r"^matmul's pullback: .* of the cotangent"):
            pullback(reordered)
    stack = xr.DataArray([np.eye(2)] * 3, {"time": ROWS}, ("time", "row", "column"))
    with pytest.raises(ValueError, match=r"axis 0 \('time'\) of a .* axis 0 of the cotangent"):
        anyops.vjp(anyops.slogdet, stack)[1]((None, pd.Series(1.0, ROWS[::-1])))
