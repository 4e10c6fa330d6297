"""Cases that users have reported as bugs of other libraries, with literal results.

test_dtypes.py and test_batching_and_loops.py have those about dtypes and vmap.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcoll

from .cases import MODES, assert_same

ROWS = np.array([[1, 2, 3, 4], [5, 6, 7, 8]], np.float32)


def counts(*by_rank):
    return np.array(by_rank, np.int32)


def lists(results):
    return jax.tree.map(np.ndarray.tolist, results)


def test_empty_arrays_keep_their_shape(pair):
    def function(group, x):
        return jaxcoll.broadcast(x, group), jaxcoll.allgather(x, group)

    results = pair.run(function, np.zeros((2, 0, 4), np.float32))
    assert [(a.shape, b.shape) for a, b in results] == [((0, 4), (2, 0, 4))] * 2


@pytest.mark.parametrize("mode", MODES)
def test_most_or_all_pairs_send_nothing(pair, mode):
    def function(group, x, counts):
        return jaxcoll.alltoallv(x, counts, group, capacity=2, on_overflow=mode)

    nothing = ([0, 0], [0, 0])
    assert lists(pair.run(function, ROWS, counts([0, 0], [0, 0]))) == [nothing, nothing]
    assert lists(pair.run(function, ROWS, counts([0, 0], [1, 0]))) == [([5, 0], [0, 1]), nothing]


def test_rows_that_stay_behind_get_no_gradient(pair):
    gradient = jax.grad(
        lambda group, x: jaxcoll.alltoallv(x, [1, 2], group, capacity=4)[0].sum(), 1
    )
    assert lists(pair.run(gradient, ROWS)) == [[1, 1, 1, 0]] * 2


@pytest.mark.faults
def test_overflow_raises_on_both_ranks_with_the_numbers(pair):
    def function(group, x, counts):
        return jaxcoll.alltoallv(x, counts, group, capacity=4)

    error = pair.fail(jaxcoll.CapacityError, function, ROWS, counts([3, 0], [3, 0]))
    assert list(error.ranks) == [0]
    assert "rank 0 receives 6 rows, but its capacity is 4" in str(error)


def test_drop_keeps_the_first_rows_and_the_rest_get_no_gradient(pair):
    def function(group, x, counts):
        def there(x):
            return jaxcoll.alltoallv(x, counts, group, capacity=4, on_overflow="drop")

        rows, received = there(x)
        back, _ = jaxcoll.alltoallv(
            rows, received, group, capacity=4, recv_offsets=[0, 3], on_overflow="drop"
        )
        return {
            "rows": rows,
            "counts": received,
            "gradient": jax.grad(lambda x: there(x)[0].sum())(x),
            "back": back,
        }

    first, _ = lists(pair.run(function, ROWS, counts([3, 0], [3, 0])))
    assert (first["rows"], first["counts"]) == ([1, 2, 3, 5], [3, 1])
    _, second = lists(pair.run(function, ROWS, counts([3, 1], [3, 1])))
    assert (second["gradient"], second["back"]) == ([1, 0, 0, 1], [5, 0, 0, 8])


HUGE = 2**31 + 8
HUGE_CALLS = {
    "broadcast": lambda x, group: jaxcoll.broadcast(x, group, root=1),
    "allgather": lambda x, group: jaxcoll.allgather(x[1], group),
    "alltoall": lambda x, group: jaxcoll.alltoall(x, group, 0, 0),
    "allreduce": lambda x, group: jaxcoll.allreduce(x, group, op="max"),
    "alltoallv": lambda x, group: jaxcoll.alltoallv(x, [1, 1], group, capacity=2)[0],
    "permute": lambda x, group: jaxcoll.permute(x, group, [(1, 0), (0, 1)]),
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("op", HUGE_CALLS)
def test_last_bytes_of_more_than_2_to_the_31_elements_arrive(pair, op):
    def function(group, tails):
        x = jnp.pad(tails, [(0, 0), (HUGE // 2 - 4, 0)])
        return HUGE_CALLS[op](x, group)[1, -4:]

    tails = np.arange(1, 17, dtype=np.uint8).reshape(2, 2, 4)
    on_first = tails[1, 0] if op in ("alltoall", "alltoallv") else tails[1, 1]
    on_second = tails[0, 1] if op == "permute" else tails[1, 1]
    assert_same(pair.run(function, tails, x64=True), [on_first, on_second])
