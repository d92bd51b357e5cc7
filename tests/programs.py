"""The references for vectorized functions: a plain loop over the items, and finite differences."""

import numpy as np
from support import to_numpy

import anyops


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def loop_over_items(function, *arrays, **options):
    """Return each result of `function`, stacked over the first axis of `arrays`."""
    with np.errstate(all="ignore"):
        results = [as_tuple(function(*items, **options)) for items in zip(*arrays, strict=True)]
    return tuple(map(np.stack, zip(*results, strict=True)))


def vectorize_like(function, arrays, **options):
    """Vectorize `function` over the first axis of `arrays`, with the shapes that it gives."""
    results = loop_over_items(function, *(x[:1] for x in arrays))
    sides = (",".join(str(x.shape[1:]) for x in side) for side in (arrays, results))
    return anyops.vectorize("->".join(sides), **options)(lambda *xs: as_tuple(function(*xs)))


def compare_with_loop(function, arrays, *libraries, tolerance=1e-10):
    expected, vectorized = loop_over_items(function, *arrays), vectorize_like(function, arrays)
    for library in libraries:
        for actual, own in zip(vectorized(*map(library, arrays)), expected, strict=True):
            np.testing.assert_allclose(to_numpy(actual), own, tolerance, tolerance, strict=True)


def assert_gradients_match(function, arrays, convert=np.asarray):
    """Compare `vjp` with central differences, along one random direction for each operand."""
    rng = np.random.default_rng(1)
    result, pullback = anyops.vjp(function, *map(convert, arrays))
    weights = [rng.normal(size=x.shape) for x in as_tuple(result)]
    gradients = pullback(tuple(weights) if len(weights) > 1 else weights[0])
    for index, (x, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        if x.dtype.kind != "f":
            assert gradient is None
            continue
        direction, losses = rng.normal(size=x.shape), []
        for step in (1e-6, -1e-6):
            moved = function(*arrays[:index], x + step * direction, *arrays[index + 1 :])
            losses.append(sum(np.sum(y * w) for y, w in zip(as_tuple(moved), weights, strict=True)))
        assert gradient.shape == x.shape
        actual, expected = np.sum(to_numpy(gradient) * direction), (losses[0] - losses[1]) / 2e-6
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-5)
