"""The two collectives that `replicate` needs from the host, on a communicator and on a mesh."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxcoll import _config
from jaxcoll._comm.communicator import Communicator
from jaxcoll._errors import UsageError
from jaxcoll._ops.allgather import allgather
from jaxcoll._ops.broadcast import broadcast
from jaxcoll._runtime import turns
from jaxcoll._tracing.call import user_line

Type = tuple[Sequence[int], str]  # A shape, and the name of a dtype.


class CommunicatorTarget:
    keeps_numpy = True

    def __init__(self, comm: Communicator, name: str | None) -> None:
        turns.touch(comm._serial)
        self._comm, self._name = comm, name
        self.members: Sequence[int] = range(comm.size)
        self.me = comm.rank

    def timeout_of(self, seconds: float) -> contextlib.AbstractContextManager[Any]:
        return self._comm._timeout_of(seconds)

    def place(self, arrays: list[Any] | None, types: Sequence[Type]) -> list[Array]:
        """The operands of `broadcast`: the root's arrays, or else placeholders."""
        if arrays is None:
            arrays = [jnp.zeros(*each, device=self._comm.device) for each in types]
        return jax.device_put(arrays, self._comm.device)

    def broadcast(self, placed: list[Array], root: int) -> list[Array]:
        return broadcast(placed, self._comm, root=root, name=self._name)

    def allgather(self, value: np.ndarray) -> dict[int, np.ndarray]:
        return dict(enumerate(np.asarray(allgather(value, self._comm, name=self._name))))


class MeshTarget:
    """Its members are processes, each of which speaks through its first device."""

    keeps_numpy = False

    def __init__(self, mesh: Mesh, name: str | None) -> None:
        self._mesh, self._name = mesh, name
        self._owners = [device.process_index for device in mesh.devices.flat]
        self.members: Sequence[int] = sorted(set(self._owners))
        self.me = jax.process_index()
        if self.me not in self.members:
            raise UsageError(f"replicate: process {self.me} has no device in {mesh}.")

    def timeout_of(self, seconds: float) -> contextlib.AbstractContextManager[Any]:
        return _config.Previous(timeout=_config.configure(timeout=seconds)["timeout"])

    def place(self, arrays: list[Any] | None, types: Sequence[Type]) -> list[Array]:
        if len(self.members) == 1:
            return jax.device_put(arrays, NamedSharding(self._mesh, jax.P()))
        return [
            self._stack(*each) for each in zip(arrays or [None] * len(types), types, strict=True)
        ]

    def broadcast(self, placed: list[Array], root: int) -> list[Array]:
        if len(self.members) == 1:
            return placed
        return self._run(broadcast, placed, root=self._owners.index(root))

    def allgather(self, value: np.ndarray) -> dict[int, np.ndarray]:
        if len(self.members) == 1:
            return {self.me: value}
        stack = self._stack(value, (value.shape, value.dtype.name))
        values = np.asarray(self._run(allgather, stack))
        return {member: values[self._owners.index(member)] for member in self.members}

    def _run(self, op: Any, stacks: Any, **options: Any) -> Any:
        program = _program(self._mesh, op, user_line(), name=self._name, **options)
        with jax.set_mesh(self._mesh):
            return program(stacks)

    def _stack(self, array: Any, kind: Type) -> Array:
        """A row for each device: `array` for this process's first one, and otherwise zeros."""
        shape, dtype = kind
        first = self._mesh.devices.flat[self._owners.index(self.me)]
        rows = [
            jax.device_put(array, device)[None]
            if array is not None and device == first
            else jnp.zeros((1, *shape), dtype, device=device)
            for device in self._mesh.local_devices
        ]
        sharding = NamedSharding(self._mesh, jax.P(self._mesh.axis_names))
        return jax.make_array_from_single_device_arrays((self._mesh.size, *shape), sharding, rows)


@functools.lru_cache(maxsize=64)
def _program(mesh: Mesh, op: Any, source: str, **options: Any) -> Any:
    """There is one for each `source`, since a program keeps the line that it was traced from."""

    def on_device(stacks: Any) -> Any:
        return op(jax.tree.map(lambda stack: stack[0], stacks), mesh.axis_names, **options)

    rows = jax.P(mesh.axis_names)
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=rows, out_specs=jax.P(), check_vma=False)
    )


Target = CommunicatorTarget | MeshTarget
