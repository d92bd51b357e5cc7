"""The names that the suite looks for in a namespace."""

#: The dtypes that the cases use. All but float16 are in the standard.
DTYPES = (
    *("bool", "int8", "uint8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)

_FUNCTIONS_2025_12 = """
__array_namespace_info__ abs acos acosh add all any arange argmax argmin argsort asarray asin asinh
astype atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
bitwise_right_shift bitwise_xor broadcast_arrays broadcast_shapes broadcast_to can_cast ceil clip
concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide empty
empty_like equal exp expand_dims expm1 eye finfo flip floor floor_divide from_dlpack full full_like
greater greater_equal hypot iinfo imag isdtype isfinite isin isinf isnan less less_equal linspace
log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul
matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply negative nextafter nonzero
not_equal ones ones_like permute_dims positive pow prod real reciprocal remainder repeat reshape
result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze stack std
subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc unique_all unique_counts
unique_inverse unique_values unstack var vecdot where zeros zeros_like
"""

#: The functions of the standard's main namespace, in revision 2025.12.
FUNCTIONS = tuple(_FUNCTIONS_2025_12.split())
