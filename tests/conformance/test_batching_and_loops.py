"""Every op under vmap and in control flow equals a Python loop over the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from . import catalog
from .cases import Case, check, numbers

BATCH = 3


def stack(by_element, axis=0):
    """From `[element][rank]` pytrees to `[rank]` pytrees with one more axis."""
    return [
        jax.tree.map(lambda *xs: np.stack(xs, axis), *own) for own in zip(*by_element, strict=True)
    ]


def operands(call, n):
    return [numbers(n, call.shape, seed=seed) for seed in range(BATCH)]


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.quick), -1])
def test_vmap_on_any_axis(ranks, axis):
    n = ranks.size

    def case(call):
        in_axis = min(axis, len(call.shape))

        def function(group, x, counts):
            return jax.vmap(lambda x: call(group, x, counts), in_axis)(x)

        batch = operands(call, n)
        arguments = (stack(batch, in_axis), call.counts_by_rank(n))
        return Case(str(call), function, arguments, stack(map(call.expect, batch)), call.tolerance)

    check(ranks, map(case, catalog.one_of_each(n) + catalog.awkward(n)))


def test_vmap_twice_over_a_tree_with_a_leaf_that_is_not_batched(ranks):
    n = ranks.size

    def case(call):
        def function(group, x, fixed, counts):
            inner = jax.vmap(lambda x: call.data(group, (x, fixed), counts), -1)
            return jax.vmap(inner)(jnp.stack([x, -x]))

        batch, fixed = operands(call, n), numbers(n, call.shape, np.int32)
        expected = stack(
            stack(
                call.expect_data([(sign * x, f) for x, f in zip(xs, fixed, strict=True)])
                for xs in batch
            )
            for sign in (1, -1)
        )
        return Case(
            str(call), function, (stack(batch, -1), fixed, call.counts_by_rank(n)), expected
        )

    check(ranks, map(case, catalog.one_of_each(n)))


def with_changing_counts(n):
    """For each call of the catalog, a series of it in which the counts differ."""
    return list(zip(*(catalog.one_of_each(n, seed=seed) for seed in range(BATCH)), strict=True))


@pytest.mark.parametrize("x_is_batched", [True, False])
def test_vmap_over_counts(ranks, x_is_batched):
    n = ranks.size

    def case(calls):
        def function(group, x, counts):
            return jax.vmap(functools.partial(calls[0], group), (1 if x_is_batched else None, -1))(
                x, counts
            )

        batch = operands(calls[0], n) if x_is_batched else operands(calls[0], n)[:1] * BATCH
        counts = stack((call.counts_by_rank(n) for call in calls), -1)
        expected = stack(call.expect(xs) for call, xs in zip(calls, batch, strict=True))
        x = stack(batch, 1) if x_is_batched else batch[0]
        return Case(str(calls[0]), function, (x, counts), expected)

    check(ranks, (case(calls) for calls in with_changing_counts(n) if calls[0].counts))


def test_gradient_under_vmap_over_counts_that_drop(ranks):
    n = ranks.size

    def case(call):
        scaled = [{key: value * k for key, value in call.counts.items()} for k in range(BATCH)]
        calls = [type(call)(call.name, call.shape, counts, **call.options) for counts in scaled]

        def function(group, x, w, counts):
            def loss(x):
                return jnp.sum(w * jax.vmap(lambda counts: call.data(group, x, counts))(counts))

            return jax.grad(loss)(x)

        xs = numbers(n, call.shape)
        ws = numbers(n, call.expect_data(xs)[0].shape, seed=1)
        expected = list(sum(np.stack(each.expect_cotangent(xs, ws)) for each in calls))
        counts = stack(each.counts_by_rank(n) for each in calls)
        return Case(str(call), function, (xs, ws, counts), expected, tolerance=1e-6)

    check(ranks, (case(call) for call in catalog.awkward(n) if call.counts))


def test_vmap_over_nothing(ranks):
    n = ranks.size

    def case(call):
        def function(group, x, counts):
            return jax.vmap(lambda x: call.data(group, x, counts))(x)

        xs = numbers(n, call.shape)
        expected = [y[None][:0] for y in call.expect_data(xs)]
        return Case(
            str(call), function, ([x[None][:0] for x in xs], call.counts_by_rank(n)), expected
        )

    check(ranks, map(case, catalog.one_of_each(n)))


def scan(step, series):
    return lax.map(step, series)


def while_loop(step, series):
    def body(carry):
        i, results = carry
        result = step(jax.tree.map(lambda x: x[i], series))
        return i + 1, jax.tree.map(lambda all_, one: all_.at[i].set(one), results, result)

    shapes = jax.eval_shape(functools.partial(scan, step), series)
    steps = jnp.where(jnp.all(series[0] > 0), BATCH, 0)  # Which the compiler cannot know.
    start = (0, jax.tree.map(jnp.zeros_like, shapes))
    return lax.while_loop(lambda carry: carry[0] < steps, body, start)[1]


def calls_of_one_jit(step, series):
    step = jax.jit(step)
    results = [step(jax.tree.map(lambda x, i=i: x[i], series)) for i in range(BATCH)]
    return jax.tree.map(lambda *ys: jnp.stack(ys), *results)


@pytest.mark.parametrize(
    "loop", [pytest.param(scan, marks=pytest.mark.quick), while_loop, calls_of_one_jit]
)
def test_loop_with_new_data_and_counts_in_each_step(ranks, loop):
    n = ranks.size

    def case(calls):
        def function(group, x, counts):
            return loop(lambda own: calls[0](group, *own), (x, counts))

        batch = operands(calls[0], n)
        counts = stack(call.counts_by_rank(n) for call in calls)
        expected = stack(call.expect(xs) for call, xs in zip(calls, batch, strict=True))
        return Case(str(calls[0]), function, (stack(batch), counts), expected)

    check(ranks, map(case, with_changing_counts(n)))


def test_cond_that_all_ranks_take_alike_in_some_steps(ranks):
    n = ranks.size
    taken = np.array([True, False, True])

    def case(call):
        def function(group, x, taken, counts):
            def op(x):
                return call.data(group, x, counts)

            def skip(x):
                return jnp.zeros_like(jax.eval_shape(op, x))

            return lax.map(lambda own: lax.cond(own[1], op, skip, own[0]), (x, taken))

        batch = operands(call, n)
        expected = stack(
            [y * runs for y in call.expect_data(xs)] for xs, runs in zip(batch, taken, strict=True)
        )
        return Case(
            str(call), function, (stack(batch), [taken] * n, call.counts_by_rank(n)), expected
        )

    check(ranks, map(case, catalog.one_of_each(n)))
