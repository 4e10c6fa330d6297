"""Data-parallel training that loses a rank half way, and finishes on the others.

jaxcoll run -n 3 examples/lose_a_rank.py
"""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoll

STEPS, BATCH, FEATURES = 200, 32, 8
TRUTH = np.linspace(-1, 1, FEATURES, dtype=np.float32)


def make_step(comm):
    """A compiled function keeps the communicator that it was traced with."""

    @jax.jit
    def step(weights, x):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - x @ TRUTH) ** 2))(weights)
        loss, grad = jaxcoll.allreduce((loss, grad), comm, op="mean")
        return weights - 0.03 * grad, loss

    return step


def main():
    comm = jaxcoll.init()
    doomed = comm.rank == 0 and comm.size > 1
    rng = np.random.default_rng(comm.rank)
    step = make_step(comm)
    done, weights = 0, jnp.zeros(FEATURES)

    while done < STEPS:
        if doomed and done == STEPS // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            with jaxcoll.typed_errors():
                updated, loss = step(weights, rng.normal(size=(BATCH, FEATURES)))
        except (jaxcoll.PeerLostError, jaxcoll.CollectiveTimeoutError) as error:
            print(f"step {done}: lost rank {', '.join(map(str, error.ranks))}")
            comm = comm.shrink()
            step = make_step(comm)
            # Some survivors may have finished the step in which others failed.
            done, weights = jaxcoll.replicate((done, weights), comm)
            continue
        done, weights = done + 1, updated
        if comm.rank == 0 and done % 40 == 0:
            print(f"step {done}: loss {loss:.2e} on {comm.size} ranks")

    np.testing.assert_allclose(weights, TRUTH, atol=1e-2)
    if comm.rank == 0:
        print(f"finished on {comm.size} ranks")


if __name__ == "__main__":
    main()
