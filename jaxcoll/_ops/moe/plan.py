"""From expert ids to where each row goes. Only integers, and nothing here communicates."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcoll._ops.moe.slots import Order
from jaxcoll._ops.moe.trip import Trip

# `_scale` is exact for products below this.
MAX_PRODUCT = 2**52
# Up to here, comparing each id with each expert costs less than a scatter's second kernel.
_MAX_COMPARISONS = 2**19


class Census(NamedTuple):
    """One rank's slots. One whose id is out of range does not travel."""

    experts: Array  # [T, k]: the ids, with `num_experts` for a slot that does not travel.
    routed: Array  # [T, k]: whether the id is other than -1.
    counts: Array  # [num_experts]
    faulty: Array
    culprit: Array  # An id that is out of range, as nearly as int32 holds it.


@functools.partial(jax.jit, static_argnames="num_experts")
def count(expert_ids: Array, num_experts: int) -> Census:
    limits, own = np.iinfo(np.int32), np.iinfo(expert_ids.dtype)
    ids = jnp.clip(expert_ids, max(limits.min, own.min), limits.max).astype(np.int32)
    lowest, highest = ids.min(initial=0), ids.max(initial=0)
    faulty = (lowest < -1) | (highest >= num_experts)
    experts = jnp.where((ids < 0) | (ids >= num_experts), num_experts, ids)
    if ids.size * num_experts <= _MAX_COMPARISONS:
        counts = jnp.sum(experts.ravel() == lax.iota(np.int32, num_experts)[:, None], 1, np.int32)
    else:
        counts = jnp.zeros(num_experts, np.int32).at[experts].add(1, mode="drop")
    return Census(experts, ids != -1, counts, faulty, jnp.where(lowest < -1, lowest, highest))


def _starts(counts: Array) -> Array:
    return jnp.cumsum(counts, -1, np.int32) - counts


def _scale(part: Array, capacity: Array, total: Array) -> Array:
    """`part * capacity // total`, without 64-bit integers."""
    guess = (part.astype(np.float32) * (capacity.astype(np.float32) / total)).astype(np.int32)
    # Both products wrap around, but their difference is small.
    return guess + (part * capacity - guess * total) // total


def _kept(offered: Array, capacities: Array) -> Array:
    """Shares each destination's capacity among sources and experts, in proportion."""
    by_destination = offered.swapaxes(0, 1).reshape(len(offered), -1)
    ends = jnp.cumsum(by_destination, 1, np.int32)
    total = jnp.maximum(ends[:, -1:], 1)
    room = jnp.minimum(capacities[:, None], total)
    kept = _scale(ends, room, total) - _scale(ends - by_destination, room, total)
    return kept.reshape(offered.shape).swapaxes(0, 1)


def _order(experts: Array, starts: Array, kept: Array) -> Order:
    """An expert keeps a source's earliest slots."""
    flat, rows = experts.ravel(), lax.iota(np.int32, experts.size)
    by_expert, slots = lax.sort((flat, rows), num_keys=1, is_stable=True)
    travels = rows < (starts + kept).at[by_expert].get(mode="fill", fill_value=0)
    inverse = flat.at[slots].set(jnp.where(travels, rows, experts.size), unique_indices=True)
    return Order(slots, inverse.reshape(experts.shape))


@jax.jit
def plan(
    census: Census, counts: Array, capacities: Array | None, rank: Array | int
) -> tuple[Array, Array, Order, Trip]:
    """`(group_sizes, dropped, order, trip)`, from all ranks' counts and, to drop, capacities."""
    size = len(counts)
    # These are indexed by source, destination and local expert.
    offered = counts.reshape(size, size, -1)
    kept = offered if capacities is None else _kept(offered, capacities)
    origins = _starts(counts).reshape(offered.shape)
    by_expert = kept.transpose(1, 2, 0)
    landings = _starts(by_expert.reshape(size, -1)).reshape(by_expert.shape).transpose(2, 0, 1)

    def sent(table: Array) -> Array:
        return lax.dynamic_index_in_dim(table, rank, 0, allow_negative_indices=False).ravel()

    def received(table: Array) -> Array:
        return lax.dynamic_index_in_dim(table, rank, 1, allow_negative_indices=False).ravel()

    trip = Trip(
        sent(kept),
        sent(origins),
        received(kept),
        sent(landings),
        received(landings),
        received(origins),
    )
    order = _order(census.experts, trip.send_offsets, trip.send_counts)
    dropped = census.routed & (order.rows == order.rows.size)
    return trip.recv_counts.reshape(size, -1).sum(0, np.int32), dropped, order, trip
