"""Ranks as the devices of a mesh in this process."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcoll

from . import Ranks

AXIS = "ranks"


def _own_part(x):
    # jax 0.11.2 crashes while it compiles any shard_map that uses an empty operand, even `x + 1`.
    return x.reshape(x.shape[1:]) if x.size else jnp.zeros(x.shape[1:], x.dtype)


class MeshRanks(Ranks):
    kind = "mesh"

    def __init__(self, devices):
        self.size = len(devices)
        self._mesh = Mesh(np.array(devices), (AXIS,))
        self._program = functools.lru_cache(16)(self._make_program)

    def _make_program(self, function):
        def on_rank(*inputs):
            inputs = jax.tree.map(_own_part, inputs)
            if callable(function):
                result = function(AXIS, *inputs)
            else:
                distinct = list(dict.fromkeys(function))
                choices = np.array([distinct.index(f) for f in function], np.int32)
                branches = [functools.partial(f, AXIS) for f in distinct]
                choice = lax.dynamic_index_in_dim(choices, lax.axis_index(AXIS), keepdims=False)
                result = lax.switch(choice, branches, *inputs)
            return jax.tree.map(lambda y: lax.expand_dims(y, [0]), result)

        # Without check_vma, types and gradients are those of a communicator. tests/mesh has it on.
        return jax.jit(
            jax.shard_map(
                on_rank, mesh=self._mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False
            )
        )

    def attempt(self, function, inputs, *, x64=False):
        program = self._program(function if callable(function) else tuple(function))
        stacked = jax.tree.map(lambda *xs: np.stack(xs), *inputs)
        try:
            with jax.enable_x64(x64), jaxcoll.typed_errors():
                results = program(*jax.device_put(stacked, NamedSharding(self._mesh, P(AXIS))))
                outcomes = [self._fetch(results, device) for device in self._mesh.devices]
                if any(isinstance(outcome, Exception) for outcome in outcomes):
                    with contextlib.suppress(jaxcoll.CollectiveError):
                        jaxcoll.check()
                return outcomes
        except jaxcoll.CollectiveError as error:
            return [error] * self.size

    @staticmethod
    def _fetch(results, device):
        def part(y):
            [shard] = [shard for shard in y.addressable_shards if shard.device == device]
            return np.asarray(shard.data.block_until_ready())[0, ...]

        try:
            return jax.tree.map(part, results)
        except Exception as error:
            if (typed := jaxcoll.diagnose(error)) is None:
                raise
            return typed


@contextlib.contextmanager
def start(devices):
    yield MeshRanks(devices)
