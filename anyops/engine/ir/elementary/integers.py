"""Integer functions with NumPy's results, including where the IR's opcodes are undefined."""

from anyops.engine.ir.builder import Builder, Variable
from anyops.engine.ir.instructions import KIND_BYTES
from anyops.engine.ir.values import Value


def _count_bits(x: Value) -> int:
    return 8 * KIND_BYTES[x.kind]


def _divide_with_remainder(x: Value, y: Value) -> tuple[Value, Value]:
    # The processor traps on a divisor of 0, and on the minimum divided by -1.
    is_special = (y == 0) | (y == -1)
    divisor = is_special.select(1, y)
    quotient = x / divisor
    remainder = x - quotient * divisor
    has_opposite_sign = (remainder != 0) & ((remainder ^ y) < 0)
    return (
        is_special.select(x * y, has_opposite_sign.select(quotient - 1, quotient)),
        has_opposite_sign.select(remainder + y, remainder),
    )


def floor_divide(x: Value, y: Value) -> Value:
    return _divide_with_remainder(x, y)[0]


def compute_remainder(x: Value, y: Value) -> Value:
    return _divide_with_remainder(x, y)[1]


def _is_valid_shift(count: Value) -> Value:
    return (count & -_count_bits(count)) == 0


def shift_left(x: Value, count: Value) -> Value:
    return _is_valid_shift(count).select(x << (count & _count_bits(x) - 1), 0)


def shift_right(x: Value, count: Value) -> Value:
    """Shift in copies of the sign bit."""
    max_count = _count_bits(x) - 1
    sign_fill = -(x >> max_count)
    return ((x ^ sign_fill) >> _is_valid_shift(count).select(count, max_count)) ^ sign_fill


def _emit_power(x: Value, y: Value) -> tuple[Value]:
    builder, varying = x.emitter, x.varying or y.varying
    assert isinstance(builder, Builder)
    product, factor, exponent = (
        Variable(builder, initial, varying=varying)
        for initial in (builder.make_constant(1, x.kind), x, y)
    )
    for _ in builder.emit_loop(0, _count_bits(x)):
        bits = exponent.read().real
        with builder.emit_if(bits != 0):
            square = factor.read().real
            product.write(product.read().real * ((bits & 1) == 0).select(1, square))
            factor.write(square * square)
            exponent.write(bits >> 1)
    return (((y < 0) & (abs(x) != 1)).select(0, product.read().real),)


def compute_power(x: Value, y: Value) -> Value:
    """Return `x**y` with wraparound. For a negative `y`, where NumPy raises, it is truncated."""
    if y.literal is None or y.literal < 1:
        return x.emitter.emit_once(_emit_power, x, y)[0]
    result = x
    for bit in f"{int(y.literal):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result
