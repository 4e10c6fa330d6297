"""The calls by which ranks learn each other's counts, and so arrive at one plan."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcoll._lowering.patterns import SLOTS, Rows
from jaxcoll._ops import rows
from jaxcoll._ops.allgather import allgather_op
from jaxcoll._ops.moe import plan
from jaxcoll._ops.moe.wire import Wire
from jaxcoll._tracing.call import Call


class Offer(NamedTuple):
    call: Call
    census: plan.Census
    capacity: int
    worst: int  # The capacity that is always enough, if all ranks have as many slots.
    align: int
    wire: Wire  # Ranks that differ in it may go on to different calls.

    @property
    def may_overflow(self) -> bool:
        return self.capacity < self.worst or not self.call.group.same_program


def to_drop(offer: Offer, priority: Array | None) -> plan.Plan:
    census, rank, align = offer.census, offer.call.group.rank(), offer.align
    terms = "on_overflow=drop" + ", with priority" * (priority is not None)
    counts, capacities = _gather(census.counts, offer, terms)
    if not offer.may_overflow:
        return plan.plan(census, counts, None, rank, None, align)
    if priority is not None:
        census = plan.without_lowest(census, counts, capacities, rank, priority, align)
        counts, _ = _gather(census.counts, offer, "the highest")
    # Without padding the highest slots fit, and need no second choice.
    return plan.plan(census, counts, capacities, rank, priority if align > 1 else None, align)


def to_fit(offer: Offer, alarm: rows.Alarm) -> plan.Plan:
    """Calls that move no rows judge the ids, and every rank's capacity."""
    census, size, rank = offer.census, offer.call.group.size, offer.call.group.rank()
    by_rank, zeros = census.counts.reshape(size, -1), jnp.zeros(size, np.int32)
    length = census.experts.size + by_rank.shape[1] * (offer.align - 1)
    spec = Rows(
        length, offer.capacity, SLOTS[:2], False, (), alarm.text, offer.worst, "rank_capacity"
    )

    def judged(indices: Sequence[Array], call: Call) -> Array:
        """The counts again. They must be used, or the call would be removed."""
        return rows.move_rows([], indices, call, spec, shared="varying")[1].send_counts

    sent = judged(alarm.indices(by_rank.sum(1, np.int32), zeros), offer.call)
    counts, _ = _gather(jnp.minimum(by_rank, sent[:, None]).ravel(), offer, "on_overflow=raise")
    if offer.align > 1 and offer.may_overflow:
        # As if each rank sent its padding to itself.
        sent += (jnp.arange(size) == rank) * plan.padding(counts, rank, offer.align)
        sent = judged([sent, zeros], offer.call.derived("with the padding of align"))
        counts = jnp.where(sent[0] < 0, 0, counts)
    return plan.plan(census, counts, None, rank, None, offer.align)


def _gather(counts: Array, offer: Offer, terms: str) -> tuple[Array, Array]:
    """Every rank's counts and capacity."""
    group = offer.call.group
    terms += f", align={offer.align}" * (offer.align > 1)
    terms += "".join({f", wire_dtype={dtype}" for dtype in offer.wire if dtype is not None})
    call = offer.call.derived(f"counts, {terms}")
    leaves = [counts] if group.same_program else [counts, jnp.int32(offer.capacity)]
    counts, *capacities = allgather_op(leaves, call, axis=0, tiled=False, to="varying")
    return counts, capacities[0] if capacities else jnp.full(group.size, offer.capacity, np.int32)
