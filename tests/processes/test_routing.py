"""moe and ragged_all_to_all between ranks whose buffers differ in length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcoll


@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_ranks_differ_in_tokens_and_capacity(trio, jit):
    def rank(comm):
        ids = np.int32([[0, 1], [1, 2], [0, 1], [1, -1]])[: [4, 0, 2][comm.rank]]
        options = {"num_experts": 3, "rank_capacity": [5, 3, 0][comm.rank], "on_overflow": "drop"}

        def loss(x):
            tokens, route = jaxcoll.moe.dispatch(x, ids, comm, **options)
            y = jaxcoll.moe.combine(tokens * 10**comm.rank, route, np.ones(ids.shape))
            return y.sum(), tokens

        x = jnp.arange(1.0, len(ids) + 1)[:, None] + 10 * comm.rank
        gradient = jax.grad(loss, has_aux=True)
        return [y.ravel().tolist() for y in (jax.jit(gradient) if jit else gradient)(x)]

    assert trio.run(rank) == [
        [[11, 10, 1, 0], [1, 3, 21, 0, 0]],
        [[], [1, 2, 21]],
        [[11, 0], []],
    ]


def test_ragged_gradient_of_rows_that_all_ranks_read(trio):
    def rank(comm):
        sizes = np.int32([[0, 1, 2], [0, 0, 0], [0, 0, 0]])
        indices = [0, 0, 0], sizes[comm.rank], [0, 1, 1], sizes[:, comm.rank]

        def loss(x):
            output = jnp.zeros([0, 2, 4][comm.rank])
            y = jaxcoll.ragged_all_to_all(x, output, *indices, axis_name=comm)
            return y.sum() * 10**comm.rank, y

        x = jnp.array([5.0, 6.0, 7.0])[: [3, 0, 1][comm.rank]]
        return [y.tolist() for y in jax.grad(loss, has_aux=True)(x)]

    assert trio.run(rank) == [[[110, 100, 0], []], [[], [0, 5]], [[0], [0, 5, 6, 0]]]
