"""The part of a custom call that depends on the kind of group, and that part for meshes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcoll import _core, _jax_compat, _spanning, _uniformity
from jaxcoll._call import Call
from jaxcoll._errors import UsageError
from jaxcoll._group import Group, MeshGroup
from jaxcoll._jax_compat import ShapedArray, hlo
from jaxcoll._wire import Dense, Pattern

_SCALAR = ShapedArray((), np.uint32)
_MESH_TRANSPORTS = {
    "cpu": ("auto", "host", "mpi", "xla"),
    "cuda": ("auto", "nccl", "direct", "xla"),
}


@dataclasses.dataclass(frozen=True)
class CustomCall:
    platform: str
    call: Call
    pattern: Pattern
    operands: Sequence[Any]
    operand_types: Sequence[Any]
    result_types: Sequence[Any]
    aliases: dict[int, int]  # From operand to result.
    attributes: dict[str, Any]  # Strings, integers and nested sequences of integers.

    def build(self, ctx: Any, target: str, **options: Any) -> Sequence[Any]:
        attributes: dict[str, Any] = {}
        for name, value in self.attributes.items():
            if isinstance(value, str):
                attributes[name] = value
            elif isinstance(value, int):
                attributes[name] = np.int64(value)
            elif len(value):
                attributes[name] = np.array(value, np.int64).ravel()
        inner = ctx.replace(avals_in=self.operand_types, avals_out=self.result_types)
        rule = jax.ffi.ffi_lowering(target, operand_output_aliases=self.aliases, **options)
        return rule(inner, *self.operands, **attributes)


def runs_direct(group: Group) -> bool:
    """Whether its GPUs can be expected to pass the direct transport's self-test."""
    if not isinstance(group, MeshGroup) or group.transport not in ("auto", "direct"):
        return False
    return jax.process_count() == 1 and _core.direct_serves(group.size)


@functools.singledispatch
def needs_staging(group: Group, platform: str) -> bool:
    """Whether the call may run on a transport that cannot move strided pieces."""
    return platform == "cuda" and not runs_direct(group)


@functools.singledispatch
def emit(group: Group, ctx: Any, custom_call: CustomCall) -> Sequence[Any]:
    raise NotImplementedError(type(group))


def _position(ctx: Any) -> Any:
    """The device's flat index in the mesh. XLA does not tell a handler."""
    context = ctx.module_context.axis_context
    names = context.mesh.axis_names
    if context.manual_axes == frozenset(names):
        return hlo.partition_id()

    # XLA runs the call on every device, with the operands replicated over the other axes.
    def position() -> list[Array]:
        def index() -> Array:
            return lax.axis_index(names).astype(np.uint32)

        return [jax.shard_map(index, in_specs=(), out_specs=jax.P(), check_vma=False)()]

    return _jax_compat.trace_into(ctx, position, [], [_SCALAR])[0]


@emit.register
def _emit_on_mesh(group: MeshGroup, ctx: Any, custom_call: CustomCall) -> Sequence[Any]:
    platform = custom_call.platform
    serving = [
        name for name in _MESH_TRANSPORTS[platform] if name != "mpi" or jax.process_count() > 1
    ]
    if group.transport not in serving:
        raise UsageError(
            f"{custom_call.call.op}: transport={group.transport!r} cannot serve a mesh of "
            f"{platform} devices. Use one of {', '.join(serving)}."
        )
    mesh = getattr(ctx.module_context.axis_context, "mesh", None)
    if mesh is None or mesh.size == 1:
        # JAX lowers a `shard_map` over one device as plain code.
        members, position = np.zeros(1, np.int64), _jax_compat.mlir.ir_constant(np.uint32(0))
    else:
        members, position = group.members(mesh), _position(ctx)
    attributes: dict[str, Any] = {
        "group": group.name,
        "members": members,
        "transport": group.transport,
    }
    attributes |= _spanning.attributes(platform)
    if platform == "cuda":
        attributes["uniform"] = int(_uniformity.survey(members.size).uniform)
    target = "jaxcoll_mesh_v1"
    needs_host = not custom_call.attributes.get("drops", isinstance(custom_call.pattern, Dense))
    if platform == "cuda" and group.command_buffers and not needs_host and runs_direct(group):
        target, position = (
            "jaxcoll_captured_v1",
            _bind(group, ctx, custom_call, position, attributes),
        )
    return dataclasses.replace(
        custom_call,
        operands=[*custom_call.operands, position],
        operand_types=[*custom_call.operand_types, _SCALAR],
        attributes=custom_call.attributes | attributes,
    ).build(ctx, target)


def _bind(
    group: MeshGroup, ctx: Any, like: CustomCall, position: Any, attributes: dict[str, Any]
) -> Any:
    """The number by which captured kernels find their group.

    A command buffer replays without the host, so this call sets the group up and reports earlier
    faults. Outside a `cond` it is the same for all calls of a group, and XLA merges them.
    """
    label = {
        "description": "the start of captured calls",
        "source": "command_buffers",
        "meaning": 0,
    }
    if like.call in _uniformity.survey(attributes["members"].size).in_branches:
        # Ranks that take different branches part here, so an error has to name the real call.
        label |= {name: like.attributes[name] for name in ("description", "source")}
    attributes = {**Dense().attributes(), **label, **attributes, "size": group.size}
    binding = CustomCall(
        like.platform, like.call, Dense(), [position], [_SCALAR], [_SCALAR], {}, attributes
    )
    return binding.build(ctx, "jaxcoll_bind_v1")[0]
