"""Axes of a mesh as a group."""

import dataclasses
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcoll import _config, _jax
from jaxcoll._errors import UsageError
from jaxcoll._groups import capture, gpu_facts
from jaxcoll._jax import runs
from jaxcoll._joining import process_meshes
from jaxcoll._lowering import overlap, partitioned
from jaxcoll._lowering.custom_call import SCALAR, CustomCall, mesh_of, position
from jaxcoll._lowering.program import current_program
from jaxcoll._lowering.targets import HOSTED
from jaxcoll._runtime.setup import prepare
from jaxcoll._tracing.group import Group, IndexGroups

_MESH_TRANSPORTS = {
    "cpu": ("auto", "host", "mpi", "xla"),
    "cuda": ("auto", "nccl", "direct", "xla"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class MeshGroup(Group):
    axes: tuple[Hashable, ...]
    subgroups: tuple[tuple[int, ...], ...] | None
    size: int
    checks: bool
    transport: str
    command_buffers: bool | str
    max_sms: int | str
    late_errors: bool
    same_program = True

    @classmethod
    def configured(cls, axes: tuple[Hashable, ...], subgroups: Any, size: int) -> Self:
        """With the present settings."""
        own = _config.settings()
        settings = own.checks, own.transport, own.command_buffers, own.max_sms, own.late_errors
        return cls(axes, subgroups, size, *settings)

    def __repr__(self) -> str:
        return self.name if self.subgroups is None else f"{self.name} in {self.subgroups}"

    @property
    def name(self) -> str:
        return repr(self.axes[0] if len(self.axes) == 1 else self.axes)

    @property
    def effects(self) -> set[Any]:
        return _jax.axis_effects(self.axes)

    @property
    def proves_invariance(self) -> bool:
        return self.subgroups is None and _jax.tracks_variance()

    def rank(self) -> Array:
        index = lax.axis_index(self.axes) if self.axes else jnp.int32(0)
        if self.subgroups is None:
            return index
        return jnp.asarray(np.argsort(np.ravel(self.subgroups)) % self.size, np.int32)[index]

    def over(self, axes: tuple[Hashable, ...]) -> "MeshGroup":
        """The group of all devices along `axes`, with the same settings."""
        return dataclasses.replace(self, axes=axes, subgroups=None, size=lax.axis_size(axes))

    def members(self, mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh) -> np.ndarray:
        """The flat positions in `mesh` of each group's ranks, as rows."""
        own = [mesh.axis_names.index(axis) for axis in self.axes]
        positions = np.arange(mesh.size, dtype=np.int64).reshape(mesh.axis_sizes)
        positions = np.moveaxis(positions, own, range(-len(own), 0))
        if self.subgroups is not None:
            order = np.ravel(self.subgroups)
            positions = positions.reshape(-1, len(order))[:, order]
        return positions.reshape(-1, self.size)

    def _members(self, ctx: Any) -> Any:
        mesh = mesh_of(ctx)
        return np.zeros((1, 1), np.int64) if mesh is None else self.members(mesh)

    def expects_direct(self) -> bool:
        device = jax.sharding.get_abstract_mesh().abstract_device
        on_gpu = device is not None and device.platform in ("gpu", "cuda")
        return on_gpu and gpu_facts.expects_direct(self)

    def runs_direct(self, ctx: Any) -> bool:
        members, program = self._members(ctx), current_program()
        return not _jax.is_export(ctx) and gpu_facts.direct_is_sure(self, members, program)

    def transports(self, platform: str) -> list[str]:
        """The settings that can serve it."""
        return [
            one for one in _MESH_TRANSPORTS[platform] if one != "mpi" or jax.process_count() > 1
        ]

    def site(self, custom_call: CustomCall, members: Any) -> tuple[str, dict[str, Any]]:
        """The call's target, and the attributes that the group adds.

        Any target but `HOSTED` takes a binding in the place of the device's position.
        """
        program, target = current_program(), HOSTED
        attributes = {"group": self.name, "members": members, "transport": self.transport}
        if custom_call.platform == "cpu":
            attributes |= _gate_attributes(members.size, custom_call)
            attributes |= process_meshes.attributes(program.devices, "cpu")
            attributes |= {"program": program.fingerprint, "program_name": program.name}
            attributes["positions"] = members.size
        elif capture.is_captured(self, members, custom_call):
            aloof = capture.stays_aloof(self, custom_call)
            target = "jaxcoll_captured_aloof_v1" if aloof else "jaxcoll_captured_v1"
            attributes["sharing"] = gpu_facts.sharing(members.size, program)
        return target, attributes

    def emit(self, ctx: Any, custom_call: CustomCall) -> Sequence[Any]:
        platform, op = custom_call.platform, custom_call.transfer.call.op
        if self.transport not in (serving := self.transports(platform)):
            raise UsageError(
                f"{op}: transport={self.transport!r} cannot serve a mesh of "
                f"{platform} devices. Use one of {', '.join(serving)}."
            )
        if mesh_of(ctx) is None and (devices := _jax.device_count(ctx)) > 1:
            raise UsageError(
                f"{op}: its group is one device, but the program runs on "
                f"{devices}. Make the call inside jax.shard_map over all of them."
            )
        program, last = current_program(), position(ctx)
        target, attributes = self.site(custom_call, self._members(ctx))
        if target != HOSTED:
            last = capture.bind(self, ctx, last, attributes)
        aside = overlap.goes_aside(custom_call, ctx)
        # Other processes learn of the call's buffers at the start of the run.
        fenced = custom_call.fenced if program.spans_processes and not aside else list
        completed = dataclasses.replace(
            custom_call,
            operands=[*fenced(custom_call.operands), last],
            operand_types=[*custom_call.operand_types, SCALAR],
            attributes=custom_call.attributes | attributes,
        )
        runs.mark_program(ctx, Needs(platform, tuple(program.devices)))
        if aside:
            return overlap.build_aside(completed, ctx, target)
        # Or a result that updates the array of its operand could be put in the operand's place.
        return custom_call.fenced(partitioned.build(completed, ctx, target))


@dataclasses.dataclass(frozen=True)
class Needs(runs.Mark):
    """Stands in a compiled program. The process that unpickles it gets ready as lowering does."""

    platform: str
    devices: tuple[jax.Device, ...]

    def meet(self) -> None:
        prepare(self.platform)
        process_meshes.attributes(self.devices, self.platform)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.meet()


def _gate_attributes(positions: int, custom_call: CustomCall) -> dict[str, Any]:
    """By which a CPU call asks for gates in a program that may fail."""
    program = current_program()
    survey, call = program.survey, custom_call.transfer.call
    may_part = program.spans_processes or survey.conditional or "callback" in survey.features
    if positions == 1 or not (may_part or custom_call.may_raise):
        return {}
    # Importing protobuf takes a while, and only such programs need it.
    from jaxcoll._lowering.hlo import cpu_gates, passes

    passes.install("cpu")
    together = not may_part and call.group.size == positions
    need = cpu_gates.Need.BESIDE_COLLECTIVES if together else cpu_gates.Need.ALWAYS
    return {"gates": int(need)}


def mesh_group(axes: tuple[Hashable, ...], op: str, index_groups: IndexGroups = None) -> MeshGroup:
    mesh = jax.sharding.get_abstract_mesh()
    for axis in axes:
        if not isinstance(axis, Hashable) or axis not in mesh.manual_axes:
            bound = ", ".join(map(repr, mesh.manual_axes)) or "none"
            raise UsageError(
                f"{op}: {axis!r} is not a bound mesh axis (bound here: {bound}). The call belongs "
                "inside jax.shard_map over that axis; outside one, pass a Communicator."
            )
    if len(set(axes)) != len(axes):
        raise UsageError(f"{op}: group={axes!r} names a mesh axis twice. Name each once.")
    size = math.prod(mesh.shape[axis] for axis in axes)
    subgroups = None if index_groups is None else parse_subgroups(index_groups, size, op)
    return MeshGroup.configured(axes, subgroups, size if subgroups is None else len(subgroups[0]))


def _as_tuples(index_groups: Any) -> tuple[tuple[int, ...], ...]:
    try:
        return tuple(tuple(map(operator.index, indices)) for indices in index_groups)
    except TypeError:
        return ()


def uneven_subgroups(index_groups: IndexGroups) -> tuple[tuple[int, ...], ...]:
    """Empty, unless they differ in length."""
    subgroups = _as_tuples(index_groups) if isinstance(index_groups, Sequence) else ()
    return subgroups if len(set(map(len, subgroups))) > 1 else ()


def parse_subgroups(
    index_groups: IndexGroups, size: int, op: str, *, equal: bool = True
) -> tuple[tuple[int, ...], ...]:
    subgroups = _as_tuples(index_groups)
    covers = sorted(index for indices in subgroups for index in indices) == list(range(size))
    if not (covers and all(subgroups)) or (equal and uneven_subgroups(subgroups)):
        raise UsageError(
            f"{op}: axis_index_groups={index_groups!r} must be lists{' of equal length' * equal} "
            f"that together hold each index from 0 to {size - 1} once."
        )
    return subgroups
