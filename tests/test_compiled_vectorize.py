"""A vectorized function under `torch.compile`: one node, whose captured values are never stale."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from calls import call
from support import assert_close
from torch._dynamo.backends.common import aot_autograd

import anyops

(A, B), _ = call("solve", (7,))
OFFSET = np.array([1.0, 2.0, 3.0])


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compile_graph(function, graphs=None, **options):
    def record_graph(module, inputs):
        if graphs is not None:
            graphs.append([str(x.target) for x in module.graph.nodes])
        return torch._functorch.aot_autograd.make_boxed_func(module)

    backend = aot_autograd(fw_compiler=record_graph)
    return torch.compile(function, backend=backend, **({"fullgraph": True} | options))


@anyops.vectorize("(n),(n)->()")
def compute_distance(x, y):
    return np.sqrt(((x - y + OFFSET) ** 2).sum())


def shift(x, amount=0.5):
    return x + amount * np.eye(len(x))


shift_slightly = partial(shift, amount=0.25)


@anyops.vectorize("(n,n),(n,r)->(n),()")
def solve_shifted(a, b, *, scale, steps=1):
    x = anyops.solve(shift_slightly(a), b)[:, 0]
    x, _ = anyops.scan(lambda x, _: (scale * x, None), x, length=steps)
    return x, compute_distance(x, b[:, 1])


def test_one_engine_call_for_any_batch_size():
    graphs = []
    compiled = compile_graph(lambda a, b: solve_shifted(a, b, scale=2.0), graphs, dynamic=True)
    for count in 5, 7:
        arrays = A[:count], B[:count]
        assert_close(compiled(*map(torch.tensor, arrays)), solve_shifted(*arrays, scale=2.0))
    (graph,) = graphs
    assert graph.count("anyops.call.default") == 1
    assert not any("linalg" in name for name in graph)


def test_gradients_reach_a_captured_tensor():
    weights = torch.tensor(OFFSET, requires_grad=True)

    @anyops.vectorize("(n,n),(n,r)->()", reduction="sum")
    def compute_loss(a, b, *, scale):
        return scale * weights @ anyops.solve(a, b)[:, 0]

    def compute_gradients(function):
        a, scale = (torch.tensor(np.array(x), requires_grad=True) for x in (A, 0.3))
        return torch.autograd.grad(function(a, scale), (a, scale, weights))

    b = torch.tensor(B)

    def evaluate(a, scale):
        return compute_loss(a, b, scale=scale.exp())

    assert_close(compute_gradients(compile_graph(evaluate)), compute_gradients(evaluate))


def test_captured_values_are_never_stale(monkeypatch):
    factor, is_negated, graphs = np.ones(3), False, []

    @anyops.vectorize("(n),()->()")
    def evaluate(x, power):
        return (-1 if is_negated else 1) * compute_distance(x, factor) ** power

    compiled, x = compile_graph(evaluate, graphs), B[..., 0]

    def assert_fresh(graph_count):
        assert_close(compiled(torch.tensor(x), 2), evaluate(x, 2))
        assert len(graphs) == graph_count

    assert_fresh(1)
    factor[0] = 5
    assert_fresh(1)
    factor = 2 * factor
    monkeypatch.setitem(globals(), "OFFSET", -OFFSET)
    assert_fresh(1)
    is_negated = True
    assert_fresh(2)


def test_the_signature_is_guarded():
    x = torch.tensor(B[..., 0])
    for reduction in None, "sum":
        function = anyops.vectorize("(n)->()", reduction=reduction)(lambda x: x @ x)
        assert_close(compile_graph(function)(x), function(x))


def test_other_state_breaks_the_graph_and_is_never_stale():
    settings, flags = SimpleNamespace(scale=1.0), np.ones(1)
    functions = lambda x: settings.scale * x, lambda x: x if flags[0] > 0 else -x
    vectorized = [anyops.vectorize("()->()")(function) for function in functions]
    compiled = compile_graph(lambda x: vectorized[0](x) + vectorized[1](x), fullgraph=False)
    x = torch.tensor(OFFSET)
    assert_close(compiled(x), 2 * x)
    settings.scale, flags[0] = 5.0, -1
    assert_close(compiled(x), 4 * x)


def test_a_shape_error_is_that_of_the_eager_call():
    compiled = compile_graph(compute_distance, fullgraph=False)
    with pytest.raises(ValueError, match=r"^compute_distance: y "):
        compiled(torch.ones(3), torch.ones(4))
