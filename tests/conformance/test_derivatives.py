"""Derivatives of every op, against the reference's linear map and its transpose."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from . import catalog
from .cases import Call, Case, check, numbers


class Sample:
    """Per-rank values for a call: operands `xs`, directions `vs`, and `ws` like its results."""

    def __init__(self, call, n):
        self.call = call
        self.xs, self.vs = (numbers(n, call.shape, seed=seed, limit=9) for seed in (1, 2))
        self.ys = call.expect_data(self.xs)
        self.ws = numbers(n, self.ys[0].shape, seed=3, limit=9)

    def pull_back(self, cotangents):
        return self.call.expect_cotangent(self.xs, cotangents)

    def case(self, transformed, expected):
        """`transformed(f, x, v, w)` runs on each rank, where `f` is the op as a function of x."""
        call = self.call

        def function(group, x, v, w, counts):
            return transformed(lambda x: call.data(group, x, counts), x, v, w)

        arguments = (self.xs, self.vs, self.ws, call.counts_by_rank(len(self.xs)))
        return Case(str(call), function, arguments, list(expected), tolerance=1e-5)


def samples(ranks, *, awkward=True):
    n = ranks.size
    calls = catalog.one_of_each(n, (2,)) + (catalog.awkward(n) if awkward else [])
    return [Sample(call, n) for call in calls]


def times(*factors):
    """The product, rank by rank, of lists of arrays."""
    return [functools.reduce(np.multiply, own) for own in zip(*factors, strict=True)]


def test_jvp(ranks):
    def transformed(f, x, v, w):
        return jax.jvp(f, (x,), (v,))

    check(
        ranks,
        (
            s.case(transformed, zip(s.ys, s.call.expect_tangent(s.vs), strict=True))
            for s in samples(ranks)
        ),
    )


@pytest.mark.quick
def test_vjp(ranks):
    def transformed(f, x, v, w):
        y, pull_back = jax.vjp(f, x)
        return y, *pull_back(w)

    check(
        ranks,
        (s.case(transformed, zip(s.ys, s.pull_back(s.ws), strict=True)) for s in samples(ranks)),
    )


def test_linear_transpose_once_twice_and_three_times(ranks):
    def transpose(f, like):
        return lambda cotangent: jax.linear_transpose(f, like)(cotangent)[0]

    def transformed(f, x, v, w):
        once = transpose(f, x)
        twice = transpose(once, w)
        return once(w), twice(v), transpose(twice, x)(w)

    def case(s):
        back = s.pull_back(s.ws)
        return s.case(transformed, zip(back, s.call.expect_tangent(s.vs), back, strict=True))

    check(ranks, map(case, samples(ranks)))


@pytest.mark.parametrize("order", ["forward over reverse", "reverse over reverse"])
def test_hessian_vector_product(ranks, order):
    def transformed(f, x, v, w):
        gradient = jax.grad(lambda x: jnp.sum(w * f(x) ** 3) / 6)
        if order == "forward over reverse":
            return jax.jvp(gradient, (x,), (v,))[1]
        return jax.grad(lambda x: jnp.vdot(gradient(x), v))(x)

    def case(s):
        return s.case(transformed, s.pull_back(times(s.ws, s.ys, s.call.expect_tangent(s.vs))))

    check(ranks, map(case, samples(ranks)))


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "checkpoint twice": lambda f: jax.checkpoint(jax.checkpoint(f)),
    "cond": lambda f: lambda x: lax.cond(jnp.all(x > 0), f, lambda x: 2 * f(x), x),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_gradient_through(ranks, wrapper):
    def transformed(f, x, v, w):
        return jax.grad(WRAPPERS[wrapper](lambda x: jnp.sum(w * f(x) ** 2) / 2))(x)

    check(
        ranks,
        (
            s.case(transformed, s.pull_back(times(s.ws, s.ys)))
            for s in samples(ranks, awkward=False)
        ),
    )


def test_op_in_both_passes_of_a_custom_vjp(ranks):
    n = ranks.size

    def case(s):
        call = s.call

        def function(group, x, w, counts):
            @jax.custom_vjp
            def op(x, counts):
                return call.data(group, x, counts)

            def backward(saved, cotangent):
                x, counts = saved
                return -jax.vjp(lambda x: call.data(group, x, counts), x)[1](cotangent)[0], None

            op.defvjp(lambda x, counts: (op(x, counts), (x, counts)), backward)
            return jax.grad(lambda x: jnp.sum(w * op(x, counts) ** 2) / 2)(x)

        expected = [-g for g in s.pull_back(times(s.ws, s.ys))]
        return Case(str(call), function, (s.xs, s.ws, call.counts_by_rank(n)), expected, 1e-5)

    check(ranks, map(case, samples(ranks, awkward=False)))


@pytest.mark.parametrize("rematerialize", [False, True])
def test_gradient_through_scan(ranks, rematerialize):
    def transformed(f, x, v, w):
        def step(x, scale):
            return 2 * x, scale * jnp.sum(w * f(x) ** 2) / 2

        body = jax.checkpoint(step) if rematerialize else step
        return jax.grad(lambda x: lax.scan(body, x, jnp.array([3.0, -1.0, 2.0]))[1].sum())(x)

    def case(s):
        return s.case(transformed, [31 * g for g in s.pull_back(times(s.ws, s.ys))])  # 3 - 4 + 32

    check(ranks, map(case, samples(ranks, awkward=False)))


@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_gradient_and_vmap(ranks, order):
    def transformed(f, x, v, w):
        def loss(x):
            return jnp.sum(w * f(x) ** 2) / 2

        batch = jnp.stack([x, v])
        if order == "vmap of grad":
            return tuple(jax.vmap(jax.grad(loss))(batch))
        return tuple(jax.grad(lambda batch: jax.vmap(loss)(batch).sum())(batch))

    def case(s):
        gradients = [s.pull_back(times(s.ws, s.call.expect_data(xs))) for xs in (s.xs, s.vs)]
        return s.case(transformed, zip(*gradients, strict=True))

    check(ranks, map(case, samples(ranks, awkward=False)))


def test_gradient_of_a_tree_with_integer_constant_and_unused_leaves(ranks):
    def transformed(f, x, v, w):
        def loss(used, unused):
            tree = f({"ids": v.astype(jnp.int32), "constant": v, "used": used, "unused": unused})
            return jnp.sum(tree["used"] * (w + tree["ids"] + tree["constant"]))

        return jax.grad(loss, argnums=(0, 1))(x, x)

    def case(s):
        weights = [w + 2 * y for w, y in zip(s.ws, s.call.expect_data(s.vs), strict=True)]
        return s.case(transformed, ((g, np.zeros_like(g)) for g in s.pull_back(weights)))

    check(ranks, map(case, samples(ranks, awkward=False)))


def test_vjp_of_complex_and_half_precision(ranks):
    def transformed(f, x, v, w):
        def pull_back(cast):
            return jax.vjp(f, cast(x))[1](cast(w))[0]

        return pull_back(lambda x: x * (1 + 2j)), pull_back(lambda x: x.astype(jnp.float16))

    def case(s):
        back = s.pull_back(s.ws)
        return s.case(transformed, ((g * np.complex64(1 + 2j), g.astype(np.float16)) for g in back))

    check(ranks, map(case, samples(ranks, awkward=False)))


def test_derivatives_fill_with_zero_when_the_result_is_not_filled(ranks):
    n = ranks.size
    options = {"capacity": 3 * n, "on_overflow": "drop"}
    cases = []
    for op, shape, counts in [
        ("alltoallv", (3 * n, 2), {"send_counts": catalog.uneven_counts(n)}),
        ("allgatherv", (3, 2), {"count": np.arange(n) % 3}),
    ]:
        s = Sample(Call(op, shape, counts, **options), n)
        expected = list(zip(s.call.expect_tangent(s.vs), s.pull_back(s.ws), strict=True))
        s.call = Call(op, shape, counts, fill_value=None, **options)
        cases.append(
            s.case(lambda f, x, v, w: (jax.jvp(f, (x,), (v,))[1], *jax.vjp(f, x)[1](w)), expected)
        )
    check(ranks, cases)
