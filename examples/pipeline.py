"""Pipeline-parallel training: each process holds one layer, and runs a program of its own.

    jaxcoll run -n 3 examples/pipeline.py
    mpiexec -n 3 python examples/pipeline.py

Activations go forward through `exchange`, and `jax.grad` sends their gradients back.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoll

MICROBATCHES, ROWS, FEATURES = 4, 16, 8


def make_layers(count):
    """Each has another width, so that each pair of neighbours exchanges another shape."""
    widths = [FEATURES, *(16 + 4 * i for i in range(count - 1)), 1]
    rng = np.random.default_rng(0)
    return [
        {"w": rng.normal(0, m**-0.5, (m, n)).astype(np.float32), "b": np.zeros(n, np.float32)}
        for m, n in itertools.pairwise(widths)
    ]


def apply_layer(layer, x, is_last):
    y = x @ layer["w"] + layer["b"]
    return y if is_last else jnp.tanh(y)


def stage_loss(layer, xs, targets, comm):
    """This rank's part of the loss: all of it on the last rank, and zero on the others."""
    is_last = comm.rank == comm.size - 1

    def microbatch(batch):
        x, target = batch
        if comm.rank > 0:
            like = jax.ShapeDtypeStruct((ROWS, len(layer["w"])), jnp.float32)
            # A call that only receives joins the backward pass through its anchor.
            x = jaxcoll.exchange({}, {comm.rank - 1: like}, comm, anchor=layer)[comm.rank - 1]
        y = apply_layer(layer, x, is_last)
        if is_last:
            return jnp.mean((y - target) ** 2)
        jaxcoll.exchange({comm.rank + 1: y}, {}, comm)
        return 0.0

    return jax.lax.map(microbatch, (xs, targets)).mean()


def whole_loss(layers, x, targets):
    for layer in layers:
        x = apply_layer(layer, x, layer is layers[-1])
    return jnp.mean((x - targets) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    comm = jaxcoll.init()
    layers = make_layers(comm.size)
    xs = np.random.default_rng(1).normal(size=(MICROBATCHES, ROWS, FEATURES)).astype(np.float32)
    targets = np.sin(xs[..., :1] + xs[..., 1:2])
    layer, xs, targets = jax.device_put((layers[comm.rank], xs, targets), comm.device)

    @jax.jit
    def step(layer):
        loss, grads = jax.value_and_grad(stage_loss)(layer, xs, targets, comm)
        layer = jax.tree.map(lambda p, g: p - 0.1 * g, layer, grads)
        return layer, grads, jaxcoll.allreduce(loss, comm)

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(whole_loss))(layers, xs, targets)[comm.rank]
        for i in range(steps):
            layer, grads, loss = step(layer)
            if i == 0:
                for name, grad in grads.items():
                    np.testing.assert_allclose(grad, expected[name], atol=1e-5)
                print(f"stage {comm.rank} on {comm.transport}: gradients match one process's")
            if comm.rank == 0 and (i % 20 == 0 or i == steps - 1):
                print(f"step {i:3}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
