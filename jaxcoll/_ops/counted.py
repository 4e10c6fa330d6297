"""The arguments that alltoallv and allgatherv share: counts, capacity, overflow and fill."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcoll import _carriers
from jaxcoll._call import Call
from jaxcoll._checks import check_choice, show, static_int
from jaxcoll._errors import UsageError
from jaxcoll._ops import rows
from jaxcoll._wire import SLOTS, Rows

_INT32 = np.iinfo(np.int32)


def is_static(value: Any) -> bool:
    return not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))


def as_index(value: Any, name: str, op: str) -> Array:
    """`value` as an array. If it holds integers, they have 32 or 64 bits."""
    try:
        index = np.asarray(value) if is_static(value) else jnp.asarray(value)
        integers = jnp.issubdtype(index.dtype, np.integer)
    except (TypeError, ValueError):
        integers = False
    if not integers:
        raise UsageError(f"{op}: {name}={value!r:.200} must hold integers. Convert it with astype.")
    if isinstance(index, np.ndarray):
        # Without 64-bit mode JAX would wrap these around.
        narrow = np.int32 if index.max(initial=0) <= _INT32.max else np.uint32
        limits = np.iinfo(narrow)
        return jnp.asarray(np.clip(index.astype(np.float64), limits.min, limits.max).astype(narrow))
    return index if index.dtype.itemsize >= 4 else index.astype(np.int32)


def check_static_counts(counts: Any, name: str, leaves: Sequence[Array], op: str) -> None:
    """For counts that `as_index` accepted, of the rows of `leaves`."""
    if not is_static(counts):
        return
    values = np.asarray(counts)
    subject = f"{op}: {name}={values.tolist()!r:.200}"
    way_out = 'Fix the counts, or pass on_overflow="drop" to clamp them.'
    if values.min(initial=0) < 0:
        raise UsageError(f"{subject} holds a negative count. {way_out}")
    total = sum(values.ravel().tolist())
    if leaves and total > len(leaves[0]):
        raise UsageError(f"{subject} sends {total} rows, but x has {len(leaves[0])}. {way_out}")


def check_static_offsets(offsets: Any, op: str) -> None:
    """For `recv_offsets` that `as_index` accepted."""
    if not is_static(offsets):
        return
    values = np.ravel(offsets).tolist()
    if [0, *values] != sorted([0, *values]):
        raise UsageError(
            f"{op}: recv_offsets={values!r:.200} must ascend from 0 or more. Leave them out to "
            "have the rows packed."
        )


def most_rows(size: int, send_counts: Any, recv_counts: Any, recv_offsets: Any) -> int | None:
    """The capacity that is needed if all ranks pass these, and they are static and fit together."""
    if not is_static((send_counts, recv_counts, recv_offsets)):
        return None
    counts = np.ravel(send_counts).tolist()
    most = max(counts, default=0)
    if recv_counts is not None and {*counts, *np.ravel(recv_counts).tolist()} != {most}:
        return None
    if recv_offsets is None:
        return size * most
    offsets = np.ravel(recv_offsets).tolist()
    apart = all(b - a >= most for a, b in itertools.pairwise(offsets))
    return max(offsets, default=0) + most if apart else None


def drops(on_overflow: str, op: str) -> bool:
    check_choice(on_overflow, ("raise", "drop"), "on_overflow", op)
    return on_overflow == "drop"


def check_rows(leaves: Sequence[Array], op: str) -> None:
    if not leaves:
        raise UsageError(f"{op}: x holds no array. Pass an array or a pytree of arrays.")
    rows.check_leaves(leaves, op)


def _fill_values(fill_value: Any, tree: Any, op: str) -> list[Any]:
    values: list[Any] = []
    try:
        jax.tree.map(
            lambda value, part: values.extend([value] * len(jax.tree.leaves(part))),
            fill_value,
            tree.unflatten(range(tree.num_leaves)),
            is_leaf=lambda value: value is None,
        )
    except ValueError as error:
        raise UsageError(
            f"{op}: fill_value={fill_value!r:.200} must be a scalar, None, or a prefix of the "
            f"pytree x, {tree}."
        ) from error
    return values


def _fill_bytes(value: Any, x: Array, op: str) -> bytes | None:
    if value is None or (isinstance(value, jax.core.Tracer) and value.ndim == 0):
        return None
    if isinstance(value, numbers.Number) or getattr(value, "shape", None) == ():
        given = np.asarray(value)
        dtype = np.dtype(np.uint32) if _carriers.is_key(x.dtype) else x.dtype
        if given.dtype.kind not in "OSU" and (dtype.kind == "c" or given.dtype.kind != "c"):
            with np.errstate(all="ignore"):
                element = given.astype(dtype)
            if jnp.issubdtype(dtype, np.inexact) or element.item() == given.item():
                return element.tobytes()
    raise UsageError(
        f"{op}: fill_value={value!r:.80} is not a scalar that {show(x)} can hold. Pass another, "
        "or a pytree with one for each leaf."
    )


def _fill_traced(x: Array, value: Array, tallies: rows.Tallies) -> Array:
    row = jnp.arange(len(x), dtype=np.uint32)[:, None]
    ends = tallies.recv_offsets + tallies.recv_counts.astype(np.uint32)
    arrived = jnp.any((row >= tallies.recv_offsets) & (row < ends), axis=1)
    return jnp.where(arrived.reshape(len(x), *[1] * (x.ndim - 1)), x, value.astype(x.dtype))


def exchange_rows(
    leaves: Sequence[Array],
    tree: Any,
    indices: dict[str, Array],
    call: Call,
    *,
    capacity: int,
    drop: bool,
    fill_value: Any,
    most_rows: int | None,
    shared: bool = False,
) -> tuple[Any, Array]:
    """`(rows, recv_counts)`. The keys of `indices` are from `SLOTS`."""
    values = _fill_values(fill_value, tree, call.op)
    spec = Rows(
        len(leaves[0]),
        static_int(capacity, "capacity", call.op),
        tuple(slot for slot in SLOTS if slot in indices),
        drop,
        tuple(_fill_bytes(value, x, call.op) for value, x in zip(values, leaves, strict=True)),
        most_rows=None if drop else most_rows,
    )
    moved, tallies = rows.move_rows(
        leaves, [indices[slot] for slot in spec.slots], call, spec, shared=shared
    )
    filled = [
        _fill_traced(x, value, tallies) if isinstance(value, jax.core.Tracer) else x
        for x, value in zip(moved, values, strict=True)
    ]
    return tree.unflatten(filled), tallies.recv_counts
