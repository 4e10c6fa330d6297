"""Every call runs, in program order, though the ranks run different programs."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcoll

from .common import WRAPPERS, assert_errors, error_of

BIG = 1 << 18  # Elements. XLA runs a program of this size on another thread.


def calls_made_by(comm, function, *arguments):
    """The descriptions of this rank's calls, from the history."""
    jaxcoll.barrier(None, comm)
    jax.block_until_ready(function(*arguments))
    jaxcoll.check()
    descriptions = [entry.description for entry in jaxcoll.history()]
    last_barrier = max(i for i, text in enumerate(descriptions) if text.startswith("barrier"))
    return descriptions[last_barrier + 1 :]


def test_a_program_that_was_compiled_ahead_runs_again_and_again(trio):
    def rank(comm):
        compiled = jax.jit(lambda x: jaxcoll.allreduce(x, comm)).lower(jnp.float32(0)).compile()
        return [float(compiled(jnp.float32(step * comm.rank))) for step in range(3)]

    assert trio.run(rank) == [[0, 3, 6]] * 3


def test_ignored_and_identical_calls_run(trio):
    def rank(comm):
        def program(x):
            first, second = jaxcoll.broadcast(x, comm), jaxcoll.broadcast(x, comm)
            return x if comm.rank == 0 else first + second

        x = jnp.float32(comm.rank + 5)
        return len(calls_made_by(comm, jax.jit(program), x)), float(jax.jit(program)(x))

    assert trio.run(rank) == [(2, 5), (2, 10), (2, 10)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_grad_of_scan_keeps_ignored_and_invariant_calls_in_each_step(trio, wrapper):
    def rank(comm):
        def loss(x, constant):
            def step(carry):
                jaxcoll.allreduce(constant, comm, op="max")
                same_in_each_step = jaxcoll.allgather(x, comm)
                result = jaxcoll.broadcast(carry, comm, root=1)
                return carry if comm.rank == 0 else result + same_in_each_step[0]

            return lax.scan(lambda carry, _: (WRAPPERS[wrapper](step)(carry), None), x, length=4)[0]

        program = jax.jit(jax.grad(loss))
        calls = calls_made_by(comm, program, 1.0, 2.0)
        return [text.split()[0] for text in calls], float(program(1.0, 2.0))

    forward, backward = ["allreduce", "allgather", "broadcast"], ["broadcast", "allgather"]
    calls, gradients = zip(*trio.run(rank), strict=True)
    assert calls == (forward * 4 + backward * 4,) * 3
    # The losses are x0, and twice x1 + 4 x0.
    assert gradients == (9, 2, 0)


@pytest.mark.parametrize("with_ref", [False, True])
def test_checkpoint_around_scan_keeps_invariant_calls_in_each_step(trio, with_ref):
    def rank(comm):
        def loss(x, constant):
            one = jax.new_ref(jnp.float32(1)) if with_ref else jnp.float32(1)

            def step(carry, _):
                factor = one[...] * jaxcoll.allgather(constant, comm).sum()
                return jaxcoll.broadcast(carry, comm) * factor, None

            return lax.scan(step, x, length=3)[0]

        program = jax.jit(jax.grad(jax.checkpoint(loss) if comm.rank else loss))
        calls = calls_made_by(comm, program, 1.0, 1.0)
        return [text.split()[0] for text in calls], float(program(1.0, 1.0))

    calls, gradients = zip(*trio.run(rank), strict=True)
    assert calls == (["allgather", "broadcast"] * 3 + ["broadcast"] * 3,) * 3
    assert gradients == (81, 0, 0)


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "scan"])
def test_rank_whose_function_has_no_result_joins_its_backward_pass(trio, wrapper):
    def rank(comm):
        def in_scan(f):
            return lambda x: jax.tree.map(jnp.sum, lax.map(f, x[None]))

        def function(x):
            y = jaxcoll.broadcast(x, comm)
            return y if comm.rank else None

        def loss(x):
            y = WRAPPERS.get(wrapper, in_scan)(function)(x)
            return y * comm.rank if comm.rank else 0.0

        x = jnp.float32(1)
        return float(jax.jit(jax.grad(loss))(x)), float(jax.grad(loss)(x))

    assert trio.run(rank) == [(3, 3), (0, 0), (0, 0)]


def test_independent_calls_keep_their_order_whichever_input_is_ready_first(trio):
    def rank(comm):
        @jax.jit
        def program(a, b):
            def slowly(x):
                return lax.fori_loop(0, 20, lambda _, y: jnp.maximum(y, jnp.sin(y)), x)

            a, b = (slowly(a), b) if comm.rank % 2 else (a, slowly(b))
            return jaxcoll.allreduce(a, comm)[-1], jaxcoll.allreduce(b, comm)[-1]

        return [tuple(map(float, program(jnp.ones(BIG), jnp.full(BIG, 10.0)))) for _ in range(3)]

    assert trio.run(rank) == [[(3, 30)] * 3] * 3


def test_eager_and_compiled_calls_on_two_communicators_keep_their_order(trio):
    def rank(comm):
        with comm.split(0, key=-comm.rank) as reverse:

            @jax.jit
            def slow(x):
                time_taken = lax.fori_loop(0, 10 * comm.rank, lambda _, y: jnp.sin(y), x)
                return jaxcoll.broadcast(x + (time_taken < -2), comm)

            results = []
            for i in range(4):
                x = jnp.full(BIG, 10.0 * i + comm.rank)
                results.append(slow(x))
                results.append(jaxcoll.broadcast(x + 100, comm))
                results.append(jax.jit(lambda x: jaxcoll.broadcast(x, reverse))(x))
            return [float(y[-1]) for y in results]

    expected = [10 * i + offset for i in range(4) for offset in (0, 100, 2)]
    assert trio.run(rank) == [expected] * 3


@pytest.mark.parametrize("size", [1, BIG])
def test_ranks_that_chain_steps_fail_at_one_call_and_stay_in_step(trio, size):
    """XLA:CPU runs a small program, or one with a callback, within its dispatch if it can."""

    def rank(comm):
        @functools.partial(jax.jit, static_argnums=1)
        def program(x, root):
            if comm.rank == 0:
                jax.debug.callback(lambda _: None, x[0])
            return jnp.sin(x) * 0 + x + jaxcoll.broadcast(x, comm, root=root)

        slowly = jax.jit(lambda x: x + (jnp.sin(x[0] + jnp.arange(BIG * 16)).max() > 9))
        outcomes = []
        for value, root in enumerate([0, comm.rank // 2, 0, comm.rank // 2, 0], 1):
            x = jnp.full(size, float(value)).block_until_ready()
            y = None
            try:
                y = program(slowly(x) if comm.rank == 1 else x, root)
                outcomes.append(float(program(y, 0)[-1]))
            except jax.errors.JaxRuntimeError as error:
                # XLA leaves a GPU's error in the results, on every rank.
                assert (y is None) == (comm.device.platform == "cpu")
                outcomes.append(type(jaxcoll.diagnose(error)))
        jax.effects_barrier()
        jaxcoll.check()
        return outcomes

    assert trio.run(rank) == [[4, jaxcoll.MismatchError, 12, jaxcoll.MismatchError, 20]] * 3


def test_placeholder_where_peers_differentiate_fails_in_the_forward_pass(trio):
    def rank(comm):
        def loss(w):
            return jaxcoll.broadcast(w if comm.rank < 2 else jnp.zeros(3), comm).sum()

        errors = [error_of(f, jnp.ones(3)) for f in (jax.grad(loss), jax.jit(jax.grad(loss)))]
        assert jaxcoll.allreduce(1, comm) == 3
        return errors

    errors = [error for pair in trio.run(rank) for error in pair]
    assert_errors(errors, jaxcoll.MismatchError, "disagree on what is differentiated")
    assert {error.ranks for error in errors} == {(2,)}


def test_rows_and_capacity_differ_by_rank(trio):
    def rank(comm):
        counts = [[0, 0, 0], [0, 1, 1], [0, 1, 3]][comm.rank]
        x = 10.0 * comm.rank + jnp.arange([0, 2, 5][comm.rank])

        def loss(x):
            rows, _ = jaxcoll.alltoallv(x, counts, comm, capacity=[0, 2, 5][comm.rank])
            return rows.sum() * comm.rank, rows

        gradient, rows = jax.jit(jax.grad(loss, has_aux=True))(x)
        return rows.tolist(), gradient.tolist()

    assert trio.run(rank) == [
        ([], []),
        ([10, 20], [1, 2]),
        ([11, 21, 22, 23, 0], [1, 2, 2, 2, 0]),
    ]


def test_eager_calls_take_any_array_and_raise_at_once(trio):
    def rank(comm):
        x = jnp.full(2, comm.rank)
        foreign = types.SimpleNamespace(
            __dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__
        )
        tree = [comm.rank, np.array(x), x, foreign]
        for _ in range(2):
            with pytest.raises(jax.errors.JaxRuntimeError, match="MismatchError") as caught:
                jaxcoll.broadcast(jnp.zeros(2 + comm.rank), comm)
            jaxcoll.diagnose(caught.value)
        with jax.disable_jit():
            results = jaxcoll.allreduce(tree, comm)
        assert all(y.devices() == {comm.device} for y in results)
        assert jaxcoll.broadcast({}, comm) == {}
        with pytest.raises(jaxcoll.UsageError, match=r"comm\.split"):
            jaxcoll.allreduce(1, comm, axis_index_groups=[[0, 1, 2]])
        return [y.tolist() for y in results]

    assert trio.run(rank) == [[3, [3, 3], [3, 3], [3, 3]]] * 3
