"""Every operator under every transform and pair of transforms, against finite differences.

A seeded sample runs by default. `ANYOPS_ALL_TRANSFORMS=1` selects the whole table.
"""

import os
import random
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from calls import FLOATING, SPECTRAL, call, dense, parts
from support import assert_close
from torch.autograd import forward_ad

import anyops
from anyops.engine.cpu.xla import direct

SAMPLE_SIZE = 16
BATCH_SIZES = (2, 1300)  # On each side of the size from which the engine is called.
REQUIRED_CASES = [
    ("torch", "cholesky", 1300, ("vjp", "jacfwd")),  # Nests the wrappers of finished transforms.
    ("torch", "inv", 1300, ("jacfwd", "jacfwd")),  # Silently zero with a plain custom function.
    ("torch", "matrix_rank", 2, ("jvp",)),  # No result has a tangent.
    ("torch", "solve", 2, ("jvp", "aot_eager")),  # The graph enters the dual level itself.
    # The signs of the engine's QR factors differ from those of the differentiated ones.
    ("torch", "lstsq", 1300, ("vjp", "vjp")),
    ("jax", "lstsq", 2, ("vjp", "vjp")),
]
STEP = 2e-3
POINT, DIRECTION = np.array([0.3, -0.2]), np.array([0.7, 1.1])


@anyops.vectorize("(n,n),(n,r)->(r),()")
def compute_quadratic_form(a, b):
    return (b * anyops.solve(a, b)).sum(axis=0), anyops.slogdet(a).logabsdet


def create_function(name, batch_size, convert):
    """Return an operator as a function from two coordinates to two projections of its results."""
    is_vectorized = name == "vectorized"
    arrays, options = call("solve" if is_vectorized else name, (2 if batch_size == 2 else 5,))
    operator = compute_quadratic_form if is_vectorized else anyops.operators[name]
    rng = np.random.default_rng(1)
    bases = [dense(rng, (2, *x.shape)) / 20 for x in arrays]
    if arrays[0].shape[-1] == arrays[0].shape[-2]:  # Gradients of Hermitian input are Hermitian.
        bases[0] = (bases[0] + bases[0].mT) / 2
    # Among many distinct matrices, one would change its pivots within a step.
    arrays = [np.resize(x, (batch_size, *x.shape[1:])) for x in arrays]
    bases = [
        np.stack([np.resize(dx, x.shape) for dx in own])
        for x, own in zip(arrays, bases, strict=True)
    ]
    results = parts(operator(*arrays, **options))
    weights = [convert(dense(rng, (2, x.size)) / x.size**0.5) for x in results]
    is_floating = [x.dtype.kind == "f" for x in (*arrays, *results)]
    operands = list(zip(map(convert, arrays), map(convert, bases), is_floating, strict=False))

    def evaluate(t):
        moved = [x + t[0] * dx[0] + t[1] * dx[1] if own else x for x, dx, own in operands]
        outputs = zip(weights, parts(operator(*moved, **options)), strict=True)
        total = 0 * t
        for index, (weight, x) in enumerate(outputs):
            if is_floating[len(operands) + index]:
                total = total + weight @ x.reshape(-1)
        return total * (1 + total / 10)  # So that a linear operator has a second derivative.

    return evaluate


def estimate_jacobian(f, t):
    steps = STEP * np.eye(2)
    near, far = (np.stack([f(t + h) - f(t - h) for h in k * steps], 1) for k in (1, 2))
    return (8 * near - far) / (12 * STEP)


def run_torch_backward(f, t):
    t = t if t.requires_grad else t.clone().requires_grad_()
    return torch.autograd.grad(f(t), t, torch.tensor(DIRECTION), create_graph=True)[0]


def run_torch_dual(f, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(t, torch.tensor(DIRECTION)))).tangent


def run_torch_compiled(backend, f, t):
    torch.compiler.reset()
    return torch.compile(f, backend=backend)(t)


# Each transform of `f` at `t`, with the kind of reference that it equals.
REFERENCES = {
    "value": lambda f, t: f(t),
    "map": lambda f, t: f(t) + f(-t),
    "forward": lambda f, t: estimate_jacobian(f, t) @ DIRECTION,
    "reverse": lambda f, t: DIRECTION @ estimate_jacobian(f, t),
}
JAX_TRANSFORMS = {
    "jit": ("value", lambda f, t: jax.jit(f)(t)),
    "checkpoint": ("value", lambda f, t: jax.checkpoint(f)(t)),
    "vmap": ("map", lambda f, t: jax.vmap(f)(jnp.stack([t, -t])).sum(0)),
    "scan": ("map", lambda f, t: jax.lax.map(f, jnp.stack([t, -t])).sum(0)),
    "jvp": ("forward", lambda f, t: jax.jvp(f, (t,), (jnp.asarray(DIRECTION),))[1]),
    "linearize": ("forward", lambda f, t: jax.linearize(f, t)[1](DIRECTION)),
    "jacfwd": ("forward", lambda f, t: jax.jacfwd(f)(t) @ DIRECTION),
    "vjp": ("reverse", lambda f, t: jax.vjp(f, t)[1](DIRECTION)[0]),
    "jacrev": ("reverse", lambda f, t: DIRECTION @ jax.jacrev(f)(t)),
}
TORCH_DIRECTION = torch.tensor(DIRECTION)
TORCH_TRANSFORMS = {
    "vmap": ("map", lambda f, t: torch.vmap(f)(torch.stack([t, -t])).sum(0)),
    "jvp": ("forward", lambda f, t: torch.func.jvp(f, (t,), (TORCH_DIRECTION,))[1]),
    "jacfwd": ("forward", lambda f, t: torch.func.jacfwd(f)(t) @ TORCH_DIRECTION),
    "vjp": ("reverse", lambda f, t: torch.func.vjp(f, t)[1](TORCH_DIRECTION)[0]),
    "jacrev": ("reverse", lambda f, t: TORCH_DIRECTION @ torch.func.jacrev(f)(t)),
    "backward": ("reverse", run_torch_backward),
    "dual": ("forward", run_torch_dual),
    "aot_eager": ("value", partial(run_torch_compiled, "aot_eager")),
    "inductor": ("value", partial(run_torch_compiled, "inductor")),
}
FRAMEWORKS = {"jax": (JAX_TRANSFORMS, jnp.asarray), "torch": (TORCH_TRANSFORMS, torch.tensor)}


def is_supported_by_torch(inner, outer):
    """PyTorch nests only `torch.func` in other transforms, and no forward mode in a dual level."""
    if inner in ("backward", "dual", "aot_eager", "inductor"):
        return inner == outer == "backward"
    return not (outer == "dual" and inner in ("jvp", "jacfwd"))


def list_cases(framework):
    transforms = FRAMEWORKS[framework][0]
    pairs = product(transforms, repeat=2)
    chains = [(x,) for x in transforms]
    chains += [pair for pair in pairs if framework == "jax" or is_supported_by_torch(*pair)]
    cases = list(product([framework], [*FLOATING, *SPECTRAL, "vectorized"], BATCH_SIZES, chains))
    if os.environ.get("ANYOPS_ALL_TRANSFORMS"):
        return cases
    # Inductor takes too long for each graph, so one graph in another test has many operators.
    cases = [case for case in cases if "inductor" not in case[-1]]
    required = [case for case in REQUIRED_CASES if case[0] == framework]
    return [*required, *random.Random(0).sample(cases, SAMPLE_SIZE // 2 - len(required))]


@pytest.mark.parametrize(
    ("framework", "name", "batch_size", "chain"),
    [*list_cases("jax"), *list_cases("torch")],
    ids=lambda x: "_in_".join(x) if isinstance(x, tuple) else None,
)
def test_transforms_match_finite_differences(framework, name, batch_size, chain, monkeypatch):
    if batch_size > 2:  # JAX then takes the callback, as it does for larger stacks.
        monkeypatch.setattr(direct, "_MAX_STACK_COST", 0)
    transforms, convert = FRAMEWORKS[framework]
    actual, expected = (create_function(name, batch_size, x) for x in (convert, np.asarray))
    for kind, transform in map(transforms.get, chain):
        actual, expected = partial(transform, actual), partial(REFERENCES[kind], expected)
    assert_close(actual(convert(POINT)), expected(POINT), 2e-6)
