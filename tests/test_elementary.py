"""The engine's elementwise functions, against NumPy in higher precision."""

import itertools
from functools import partial

import numpy as np
import pytest

from anyops.engine.cpu.jit import load_function
from anyops.engine.ir.affine import to_affine
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.numbers import join_parts
from anyops.engine.ir.values import Value
from anyops.engine.ir.verifier import verify_function
from anyops.engine.kernels.elementwise import (
    FUNCTIONS,
    REDUCTIONS,
    convert_number,
    get_reduction_identity,
    make_number,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LANE_COUNT = 4
SAMPLE_COUNT = 4000
FLOAT_DTYPES = ["float32", "float64"]


@pytest.fixture(params=["native", "unfused"])
def fma_mode(request, monkeypatch):
    """Also run with two roundings in each `fma`, as on a processor that has no such instruction."""
    if request.param == "unfused":
        monkeypatch.setattr(Value, "fma", lambda x, factor, addend: x * factor + addend)


def compile_function(function, dtype, operand_count, lane_count=LANE_COUNT):
    """Return a function of NumPy vectors that applies an IR `function` to their entries."""
    builder, dtype = Builder(lane_count, checks_bounds=True), np.dtype(dtype)
    kind = "int8" if dtype.kind == "b" else np.zeros(0, dtype).real.dtype.name
    part_count = 2 if dtype.kind == "c" else 1
    size, input_address, output_address = (builder.add_parameter() for _ in range(3))
    source = builder.bind_buffer(input_address, kind)
    for index in builder.emit_loop(0, to_affine(size), lane_count):
        parts = [
            builder.load_lanes(source, index + to_affine(size) * row, 1, 1, None)[0]
            for row in range(operand_count * part_count)
        ]
        parts = [part.cast("bool") if dtype.kind == "b" else part for part in parts]
        result = function(*map(join_parts, itertools.batched(parts, part_count, strict=True)))
        result_kind = result.real.kind
        target = builder.bind_buffer(output_address, result_kind.replace("bool", "int8"))
        for row, part in enumerate(result.parts):
            offset = index + to_affine(size) * row
            builder.store_lanes(target, offset, 1, [part.cast(target.kind)], None)
    code = load_function(builder.function)

    def run_kernel(*operands):
        count = len(operands[0])
        rows = [part for x in operands for part in (x.real, x.imag)[:part_count]]
        inputs = np.pad(np.array(rows, kind), [(0, 0), (0, -count % lane_count)])
        outputs = np.empty((len(result.parts), inputs.shape[1]), result_kind)
        assert code.call(0, inputs.shape[1], inputs.ctypes.data, outputs.ctypes.data) == 0
        return make_complex(*outputs[:, :count]) if len(outputs) == 2 else outputs[0, :count]

    return run_kernel


def make_complex(real, imag):
    result = real.astype(np.result_type(real, np.complex64))
    result.imag = imag
    return result


def get_reference(name):
    return getattr(np, name)


def count_operands(name):
    return getattr(get_reference(name), "nin", 1)


def compile_kernel(name, dtype):
    return compile_function(FUNCTIONS[name], dtype, count_operands(name))


def get_special_values(dtype):
    limits = np.finfo(dtype)
    finite = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 1.5, 2, 2.5, 3, limits.max]
    values = np.array([*finite, 1 / limits.eps + 1, np.inf, np.nan], dtype)
    return np.concatenate([values, -values])


def sample_floats(rng, dtype):
    """Return shuffled samples of every magnitude, and near the hard points of each function."""
    limits = np.finfo(dtype)

    def sample_log_uniform(low, high):
        return np.exp2(rng.uniform(low, high, SAMPLE_COUNT))

    def perturb(centers):
        offsets = sample_log_uniform(-limits.nmant - 2, -1) * rng.choice([-1, 1], SAMPLE_COUNT)
        return rng.choice(centers, SAMPLE_COUNT) * (1 + offsets)

    log_limits = np.abs(np.log([limits.max, limits.tiny, limits.smallest_subnormal]))
    magnitudes = [
        sample_log_uniform(limits.minexp - limits.nmant, limits.maxexp - 1e-6),
        sample_log_uniform(-30, 30),
        sample_log_uniform(-3, 3),
        rng.uniform(0, 1.1 * log_limits.max(), SAMPLE_COUNT),
        rng.integers(0, 100, SAMPLE_COUNT) / 2,
        np.round(sample_log_uniform(0, 24)) * (np.pi / 2),
        perturb([1]),
        perturb([0.5, 0.5**0.5, 2**0.5, np.log(2) / 2, np.pi / 4, 2**20, 1 / limits.eps]),
        perturb([*log_limits, log_limits[0] + np.log(2)]),
    ]
    samples = rng.permutation(np.concatenate(magnitudes).astype(dtype))
    return samples * rng.choice([-1, 1], len(samples)).astype(dtype)


def make_real_operands(dtype, operand_count):
    rng = np.random.default_rng(0)
    special = np.array(list(itertools.product(get_special_values(dtype), repeat=operand_count)))
    return [np.concatenate([column, sample_floats(rng, dtype)]) for column in special.T]


def widen(x):
    return x.astype(np.result_type(x, np.longdouble))


def measure_ulp_errors(actual, expected, magnitude=None):
    """Return the errors in ulps of `magnitude`; infinite where a NaN or an infinity differs."""
    limits, rounded = np.finfo(actual.dtype), expected.astype(actual.dtype)
    magnitude = np.abs(expected) if magnitude is None else magnitude
    exponent = np.frexp(np.maximum(magnitude, limits.tiny))[1]
    errors = np.abs(actual - expected) / np.ldexp(widen(limits.eps), exponent - 1)
    is_same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    return np.where(is_same & ~np.isfinite(rounded), 0, np.where(np.isnan(errors), np.inf, errors))


def assert_errors_below(errors, bound, operands, actual):
    index = np.argmax(errors)
    # Where long double is float64, the reference has an error of its own.
    reference_error = 2 * np.finfo(np.longdouble).eps / np.finfo(actual.dtype).eps
    message = f"{[x[index] for x in operands]} gives {actual[index]}"
    assert errors[index] <= bound + reference_error, message


def assert_zero_signs_equal(actual, expected):
    is_zero = (expected == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual) & is_zero, np.signbit(expected) & is_zero)


REAL_ULP_BOUNDS = {
    "acos": 3,
    "acosh": 3,
    "asin": 3,
    "asinh": 3,
    "atan": 2,
    "atan2": 2,
    "atanh": 3,
    "cos": 2.5,
    "cosh": 2,
    "exp": 1.5,
    "expm1": 2.5,
    "hypot": 1.5,
    "log": 1.5,
    "log10": 0.6,
    "log1p": 1.5,
    "log2": 0.6,
    "logaddexp": 2.5,
    "pow": 1.5,
    "sin": 2.5,
    "sinh": 2,
    "tan": 4,
    "tanh": 3,
}


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("name", REAL_ULP_BOUNDS)
@pytest.mark.usefixtures("fma_mode")
def test_real_function_is_within_its_ulp_bound(name, dtype):
    operands = make_real_operands(dtype, count_operands(name))
    actual, expected = (
        compile_kernel(name, dtype)(*operands),
        get_reference(name)(*map(widen, operands)),
    )
    # logaddexp cancels near its zeros, as NumPy's does.
    magnitude = np.abs(expected) + np.abs(np.maximum(*operands)) if name == "logaddexp" else None
    errors = measure_ulp_errors(actual, expected, magnitude)
    assert_errors_below(errors, REAL_ULP_BOUNDS[name], operands, actual)
    assert_zero_signs_equal(actual, expected)


COMMON_NAMES = "abs add equal greater greater_equal isfinite isinf isnan less less_equal maximum"
COMMON_NAMES += " minimum multiply not_equal"
NUMERIC_NAMES = f"{COMMON_NAMES} ceil conj floor floor_divide imag negative positive real remainder"
NUMERIC_NAMES += " round sign square subtract trunc"
BITWISE_NAMES = "bitwise_and bitwise_invert bitwise_or bitwise_xor"
EXACT_REAL_NAMES = f"{NUMERIC_NAMES} copysign divide nextafter reciprocal signbit sqrt".split()
INTEGER_NAMES = f"{NUMERIC_NAMES} {BITWISE_NAMES} bitwise_left_shift bitwise_right_shift".split()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("name", EXACT_REAL_NAMES)
@pytest.mark.usefixtures("fma_mode")
def test_exact_real_function_equals_numpy(name, dtype):
    operands = make_real_operands(dtype, count_operands(name))
    actual, expected = compile_kernel(name, dtype)(*operands), get_reference(name)(*operands)
    np.testing.assert_array_equal(actual, expected, strict=True)
    # NumPy's choice between equal zeros depends on the platform.
    if name not in ("maximum", "minimum", "nextafter"):
        assert_zero_signs_equal(actual, expected)


def make_integer_operands(dtype, operand_count):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    values = [*range(-5, 6), 31, 32, 33, 63, 64, 65, limits.min, limits.min + 1, limits.max]
    values += list(rng.integers(limits.min, limits.max, 40) >> rng.integers(0, limits.bits, 40))
    return list(np.array(list(itertools.product(values, repeat=operand_count)), dtype).T)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("name", INTEGER_NAMES)
def test_integer_function_equals_numpy(name, dtype):
    operands = make_integer_operands(dtype, count_operands(name))
    actual, expected = compile_kernel(name, dtype)(*operands), get_reference(name)(*operands)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", f"{COMMON_NAMES} {BITWISE_NAMES}".split())
def test_bool_function_equals_numpy(name):
    operands = np.array(list(itertools.product([False, True], repeat=count_operands(name)))).T
    actual, expected = compile_kernel(name, "bool")(*operands), get_reference(name)(*operands)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_power_wraps_around_and_truncates(dtype):
    x, y = make_integer_operands(dtype, 2)
    truncated = np.where(np.abs(x) == 1, x ** (y & 1), 0)
    expected = np.where(y < 0, truncated, x ** np.maximum(y, 0))
    np.testing.assert_array_equal(compile_kernel("pow", dtype)(x, y), expected, strict=True)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.usefixtures("fma_mode")
def test_power_is_accurate_where_the_result_is_finite(dtype):
    x = np.abs(make_real_operands(dtype, 1)[0])
    log_limit = 1.1 * np.log(np.finfo(dtype).max)
    y = (np.random.default_rng(0).uniform(-log_limit, log_limit, len(x)) / np.log(x)).astype(dtype)
    actual = compile_kernel("pow", dtype)(x, y)
    errors = measure_ulp_errors(actual, widen(x) ** widen(y))
    assert_errors_below(errors, REAL_ULP_BOUNDS["pow"], [x, y], actual)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.usefixtures("fma_mode")
def test_representable_powers_and_logarithms_are_exact(dtype):
    pairs = itertools.product(range(-200, 200), range(54))
    triples = [(x, y, x**y) for x, y in pairs if abs(x**y) < 1 / float(np.finfo(dtype).eps)]
    x, y, expected = np.array(triples, dtype).T
    np.testing.assert_array_equal(compile_kernel("pow", dtype)(x, y), expected)
    for name, base, exponents in (("log2", 2, range(-149, 128)), ("log10", 10, range(-37, 39))):
        powers = np.array([float(base) ** exponent for exponent in exponents], dtype)
        np.testing.assert_array_equal(compile_kernel(name, dtype)(powers), exponents)


def compile_constant_power(dtype, exponent):
    def emit_power(x):
        return FUNCTIONS["pow"](x, make_number(x.real.emitter, exponent, dtype))

    return compile_function(emit_power, dtype, 1)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("exponent", [-3, -2, -1, 0, 0.5, 1, 1.5, 2, 3, 4, 5])
def test_real_power_with_literal_exponent(exponent, dtype):
    (x,) = make_real_operands(dtype, 1)
    actual = compile_constant_power(dtype, exponent)(x)
    expected = np.sqrt(widen(x)) if exponent == 0.5 else widen(x) ** exponent
    assert_errors_below(measure_ulp_errors(actual, expected), 2.5, [x], actual)
    assert_zero_signs_equal(actual, expected)


@pytest.mark.parametrize("exponent", [0, 1, 2, 5, 70])
def test_integer_power_with_literal_exponent(exponent):
    (x,) = make_integer_operands("int64", 1)
    np.testing.assert_array_equal(compile_constant_power("int64", exponent)(x), x**exponent)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@pytest.mark.usefixtures("fma_mode")
def test_angles_nearest_to_a_multiple_of_half_pi(name):
    # The worst float64 overall, the worst below 2**20, and others from continued fractions of pi
    x = np.array([6381956970095103 * 2.0**797, 45.553093477052, 355, 5419351, 214112296674652])
    actual = compile_kernel(name, "float64")(x)
    errors = measure_ulp_errors(actual, get_reference(name)(widen(x)))
    assert_errors_below(errors, REAL_ULP_BOUNDS[name], [x], actual)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("name", ["sin", "remainder"])
def test_slow_path_of_one_lane_leaves_the_others_unchanged(name, dtype):
    operands = make_real_operands(dtype, count_operands(name))
    single_lane = compile_function(FUNCTIONS[name], dtype, len(operands), lane_count=1)
    np.testing.assert_array_equal(compile_kernel(name, dtype)(*operands), single_lane(*operands))


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
@pytest.mark.parametrize("name", ["pow", "remainder", "floor_divide"])
@pytest.mark.parametrize("order", [1, -1])
def test_uniform_operand_mixes_with_varying_operand(order, name, dtype):
    def apply_with_constant(x):
        return FUNCTIONS[name](*(x, make_number(x.emitter, 7, dtype))[::order])

    x = np.array([0, 1, -3, 5, 2**30], dtype)
    expected = compile_kernel(name, dtype)(*(x, np.full_like(x, 7))[::order])
    np.testing.assert_array_equal(compile_function(apply_with_constant, dtype, 1)(x), expected)


def test_sine_and_cosine_share_one_reduction_of_a_uniform_angle():
    builder = Builder(LANE_COUNT)
    angle = builder.add_parameter().cast("float64")
    FUNCTIONS["add"](FUNCTIONS["sin"](angle), FUNCTIONS["cos"](angle))
    verify_function(builder.function)
    assert [instruction.opcode for instruction in builder.function.body].count("if") == 1


COMPLEX_DTYPES = ["complex64", "complex128"]
COMPLEX_ULP_BOUNDS = {
    "abs": 1.5,
    "acos": 4,
    "acosh": 4,
    "asin": 5,
    "asinh": 5,
    "atan": 5,
    "atanh": 5,
    "cos": 4,
    "cosh": 4,
    "divide": 4,
    "exp": 4,
    "expm1": 4,
    "log": 3,
    "log10": 4,
    "log1p": 4,
    "log2": 4,
    "reciprocal": 3,
    "sign": 3,
    "sin": 4,
    "sinh": 4,
    "sqrt": 2.5,
    "tan": 6,
    "tanh": 6,
}
"""In ulps of the result's modulus."""


def sample_complex(rng, dtype):
    part_dtype = np.finfo(dtype).dtype
    real, imag = sample_floats(rng, part_dtype), sample_floats(rng, part_dtype)
    similar = real * rng.uniform(-1, 1, len(real)).astype(part_dtype)
    return rng.permutation(np.concatenate([make_complex(real, imag), make_complex(real, similar)]))


def make_special_complex(dtype):
    values = get_special_values(np.finfo(dtype).dtype)
    return make_complex(*np.array(list(itertools.product(values, repeat=2))).T)


def compute_complex_reference(name, *operands):
    z, *others = map(widen, operands)
    # NumPy's complex log1p cancels near 0, and it and expm1 lack the standard's special values.
    if name == "log1p":
        result = np.log(make_complex(z.real + 1, z.imag))
        near_zero = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
        return make_complex(np.where(np.abs(z) < 0.5, near_zero, result.real), result.imag)
    if name == "expm1":
        return np.where((np.abs(z.real) < 1) & np.isfinite(z), np.expm1(z), np.exp(z) - 1)
    if name == "reciprocal":
        return 1 / z
    return get_reference(name)(z, *others)


def measure_complex_ulp_errors(actual, expected):
    parts = (expected.real, expected.imag)
    modulus = np.hypot(*(np.where(np.isfinite(part), part, 0) for part in parts))
    return np.maximum(
        measure_ulp_errors(actual.real, expected.real, modulus),
        measure_ulp_errors(actual.imag, expected.imag, modulus),
    )


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
@pytest.mark.parametrize("name", COMPLEX_ULP_BOUNDS)
def test_complex_function_is_within_its_ulp_bound(name, dtype):
    rng = np.random.default_rng(0)
    operands = [sample_complex(rng, dtype) for _ in range(count_operands(name))]
    actual = compile_kernel(name, dtype)(*operands)
    errors = measure_complex_ulp_errors(actual, compute_complex_reference(name, *operands))
    assert_errors_below(errors, COMPLEX_ULP_BOUNDS[name], operands, actual)


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
@pytest.mark.parametrize("name", [name for name in COMPLEX_ULP_BOUNDS if name != "divide"])
def test_complex_function_at_special_values(name, dtype):
    z = make_special_complex(dtype)
    actual, expected = compile_kernel(name, dtype)(z), compute_complex_reference(name, z)
    # C99 leaves the sign of one part open where the other part is undefined.
    is_sign_open = np.isnan(z) | np.isnan(expected)
    actual, expected = (
        np.where(is_sign_open, make_complex(np.abs(w.real), np.abs(w.imag)), w)
        for w in (actual, expected)
    )
    errors = measure_complex_ulp_errors(actual, expected)
    assert_errors_below(errors, COMPLEX_ULP_BOUNDS[name], [z], actual)
    if name not in ("expm1", "reciprocal", "sign"):
        is_finite = np.isfinite(z)
        assert_zero_signs_equal(actual.real[is_finite], expected.real[is_finite])
        assert_zero_signs_equal(actual.imag[is_finite], expected.imag[is_finite])


def make_complex_pairs(dtype):
    values = np.array([0, -0.0, 1, -2, np.inf, -np.inf, np.nan], np.finfo(dtype).dtype)
    parts = np.array(list(itertools.product(values, repeat=4))).T
    return make_complex(*parts[:2]), make_complex(*parts[2:])


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
def test_complex_division_at_special_values(dtype):
    operands = make_complex_pairs(dtype)
    actual = compile_kernel("divide", dtype)(*operands)
    errors = measure_complex_ulp_errors(actual, compute_complex_reference("divide", *operands))
    assert_errors_below(errors, COMPLEX_ULP_BOUNDS["divide"], operands, actual)


EXACT_COMPLEX_NAMES = "add conj equal imag isfinite isinf isnan multiply negative not_equal"
EXACT_COMPLEX_NAMES += " positive real round square subtract"


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
@pytest.mark.parametrize("name", EXACT_COMPLEX_NAMES.split())
def test_exact_complex_function_equals_numpy(name, dtype):
    operands = make_complex_pairs(dtype)[: count_operands(name)]
    if name == "round":
        operands = [make_special_complex(dtype)]
    actual, expected = compile_kernel(name, dtype)(*operands), get_reference(name)(*operands)
    np.testing.assert_array_equal(actual.real, expected.real, strict=True)
    np.testing.assert_array_equal(actual.imag, expected.imag, strict=True)


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
@pytest.mark.parametrize("literal", [None, -1, 0, 0.5, 1, 2, 3, 2.5, 1 + 2j])
def test_complex_power(literal, dtype):
    rng = np.random.default_rng(0)
    z, exponent = (rng.normal(0, 3, (2, 2000)) + 1j * rng.normal(0, 3, (2, 2000))).astype(dtype)
    if literal is None:
        z[:20], exponent[10:30] = 0, 0
        actual = compile_kernel("pow", dtype)(z, exponent)
    else:
        exponent[:] = literal
        actual = compile_constant_power(dtype, literal)(z)
    errors = measure_complex_ulp_errors(actual, widen(z) ** widen(exponent))
    condition = np.nan_to_num(np.abs(exponent * np.log(z)), posinf=0) * (dtype == "complex128")
    assert_errors_below(errors / (1 + condition), 3, [z, exponent], actual)


ALL_DTYPES = ["bool", "int32", "int64", *FLOAT_DTYPES, *COMPLEX_DTYPES]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", ALL_DTYPES)
@pytest.mark.parametrize("target", ALL_DTYPES)
def test_conversion_equals_astype(source, target):
    x = np.array([0, 1, -1, 0.5, -2.75, 256, 2**24 + 1, 3j, 1.5 - 2j]).astype(source)
    actual = compile_function(partial(convert_number, target), source, 1)(x)
    np.testing.assert_array_equal(actual, x.astype(target), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float64"])
@pytest.mark.parametrize("reduction", ["max", "min", "prod", "sum"])
def test_reduction_identity_is_neutral(reduction, dtype):
    def combine_with_identity(x):
        identity = make_number(x.emitter, get_reduction_identity(reduction, dtype), dtype)
        return FUNCTIONS[REDUCTIONS[reduction]](identity, x)

    x = np.array([0, 1, -(2**31), 2**31 - 1]).astype(dtype)
    np.testing.assert_array_equal(compile_function(combine_with_identity, dtype, 1)(x), x)
