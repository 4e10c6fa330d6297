"""dispatch, follow and combine.

The ranks gather each other's counts, so each knows where every row lands. Rows then move in one
kernel where `fused` serves them, and else in `passes`. Either way, one row crosses for each token
and rank that needs it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcoll._errors import UsageError
from jaxcoll._groups.resolve import begin
from jaxcoll._ops import counted, rows, variance
from jaxcoll._ops.moe import agreement, fused, passes, plan, quantised, slots, wire
from jaxcoll._ops.moe.pairs import Pairs, by_slot, pair_up
from jaxcoll._ops.types import OnOverflow, Ranks, Tree
from jaxcoll._tracing.call import Call, collective
from jaxcoll._tracing.checks import show, static_int
from jaxcoll._tracing.group import IndexGroups
from jaxcoll._tracing.operands import as_array, as_index, check_computable

_MAX_ALIGN = 2**20
_MAX_EXPERTS = 2**24  # Every rank gets a count for each expert from every rank.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """What `dispatch` did, for `combine` to undo. A pytree.

    Attributes:
      group_sizes: how many rows each of this rank's experts got, with their padding (int32).
      token_counts: the same without the padding.
      dropped: `[T, k]`; true for this rank's slots that did not fit.
    """

    group_sizes: Array
    token_counts: Array
    dropped: Array
    _places: plan.Places = dataclasses.field(repr=False)
    _pairs: Pairs | None = dataclasses.field(repr=False)  # None if it is for the kernel.
    # `group` and `axis_index_groups`.
    _ranks: tuple[Any, IndexGroups] = dataclasses.field(repr=False, metadata={"static": True})
    _capacity: int = dataclasses.field(repr=False, metadata={"static": True})


@collective
def dispatch(
    x: Tree,
    expert_ids: Any,
    group: Ranks,
    *,
    num_experts: int,
    rank_capacity: int | None = None,
    on_overflow: OnOverflow = "raise",
    align: int = 1,
    wire_dtype: Any = None,
    priority: Any = None,
    axis_index_groups: IndexGroups = None,
    name: str | None = None,
) -> tuple[Tree, Route]:
    """Sends each token to the ranks that hold its experts.

    Args:
      x: `[T, D]` tokens, or a pytree of arrays with T rows.
      expert_ids: `[T, k]` integers. -1 routes nowhere; any other id out of range raises.
      group: mesh axes or a communicator, of n ranks.
      num_experts: E. Rank r holds experts `r * E / n` up to `(r + 1) * E / n`.
      rank_capacity: the rows of the result. The default is the worst case: `n * T * k`, and
        the padding of `align`.
      on_overflow: "raise", or "drop" to cut every source's and expert's rows in proportion. The
        latest tokens go first.
      align: each expert's rows are padded with zeros to a multiple of it.
      wire_dtype: a float8 type, in which float rows cross with a scale for each 128 columns. They
        arrive in their own dtype, and gradients pass straight through.
      priority: `[T, k]`. With "drop", a source loses the lowest of its slots for a full rank.
      axis_index_groups: subgroups, as in `lax`.

    Returns:
      `(tokens, route)`. `tokens` is sorted by local expert, then source, then token, and padded
      with zeros. `route.group_sizes` is for `lax.ragged_dot`; `route.dropped` is a `[T, k]` mask.

    >>> @jax.shard_map(mesh=mesh, in_specs=P("devices"), out_specs=P("devices"))
    ... def f(x, ids):
    ...     tokens, route = jaxcoll.moe.dispatch(x, ids, "devices", num_experts=8, rank_capacity=3)
    ...     return tokens.T, route.group_sizes[None]
    >>> tokens, sizes = f(jnp.arange(1, 5)[:, None], jnp.array([[1, 2], [0, 7], [1, -1], [6, 2]]))
    >>> print(jnp.hstack([tokens, sizes]))
    [[2 1 3 1 2]
     [1 4 0 2 0]
     [0 0 0 0 0]
     [4 2 0 1 1]]
    """
    call, leaves, tree = begin("moe.dispatch", x, group, axis_index_groups, name)
    counted.check_rows(leaves, call.op)
    drop = counted.drops(on_overflow, call.op)
    ids = as_index(expert_ids, "expert_ids", call.op)
    num_experts = static_int(num_experts, "num_experts", call.op)
    _check_experts(leaves[0], ids, num_experts, call)
    align = _check_align(align, call)
    narrowed = wire.choose(wire_dtype, leaves, call.op)
    priority = None if priority is None else _priority(priority, ids, call)
    worst = _most_rows(call.group.size * ids.size, num_experts // call.group.size, align)
    capacity = _capacity(rank_capacity, worst, align, drop, call)

    [ids] = variance.vary([variance.whole(ids)], call)
    census = plan.count(ids, num_experts)
    alarm = rows.Alarm(
        f"That expert id is out of range for num_experts={num_experts}. Use ids from 0 to "
        f"{num_experts - 1}, or -1 to route nowhere.",
        census.faulty,
        census.culprit,
    )
    offer = agreement.Offer(call, census, capacity, worst, align, narrowed)
    agreed = agreement.to_drop(offer, priority) if drop else agreement.to_fit(offer, alarm)

    places, own, pending = agreed.places, call.group, alarm if drop else None
    ranks = (own.axes, own.subgroups) if own.same_program else (group, None)
    in_kernel = fused.serves(places, call, capacity)
    if in_kernel and fused.narrows(leaves, narrowed):
        pairs, tokens = None, fused.spread(leaves, places, call, capacity, pending, narrowed)
    else:
        pairs = pair_up(places, call, capacity, pending)
        tokens = passes.spread(leaves, pairs, call, narrowed)
    return tree.unflatten(tokens), Route(*agreed, None if in_kernel else pairs, ranks, capacity)


@collective
def follow(values: Tree, route: Route, per_slot: bool = False, *, name: str | None = None) -> Tree:
    """Sends more rows the way that `dispatch` sent its tokens, with no new plan.

    Args:
      values: `[T, ...]`, or a pytree of such arrays.
      route: from `dispatch`.
      per_slot: whether `values` is `[T, k, ...]`, so that each row gets its own slot's.

    Returns:
      A row for each row of `dispatch`'s result. Padding is zero.

    >>> @jax.shard_map(mesh=mesh, in_specs=P("devices"), out_specs=P("devices"))
    ... def f(ids, weights):
    ...     _, route = jaxcoll.moe.dispatch(ids, ids, "devices", num_experts=4, rank_capacity=3)
    ...     return jaxcoll.moe.follow(weights, route, per_slot=True)[None]
    >>> print(f(jnp.array([[0, 1], [3, 0], [2, -1], [1, 1]]), jnp.arange(1, 9).reshape(4, 2)))
    [[1 4 0]
     [2 7 8]
     [5 0 0]
     [3 0 0]]
    """
    _check_route(route, "moe.follow")
    call, leaves, tree = begin("moe.follow", values, *route._ranks, name)
    counted.check_rows(leaves, call.op)
    places, pairs = route._places, route._pairs
    leading = places.ranks.shape[: 2 if per_slot else 1]
    for x in leaves:
        if x.shape[: len(leading)] != leading:
            raise UsageError(
                f"{call.op}: values holds {show(x)}, but with per_slot={bool(per_slot)} its shape "
                f"must begin with {list(leading)}, as that of expert_ids does."
            )
    if per_slot:
        count = places.ranks.size
        leaves = [variance.whole(x, [0, 1]).reshape(count, *x.shape[2:]) for x in leaves]
        pairs = pairs and by_slot(pairs, places, call.group.size)
        places, call = places.by_slot(), call.derived("per_slot")
    if pairs:
        return tree.unflatten(passes.spread(leaves, pairs, call))
    return tree.unflatten(fused.spread(leaves, places, call, route._capacity, None, ()))


@collective
def combine(
    hidden: Tree, route: Route, weights: Any = None, scales: Any = None, *, name: str | None = None
) -> Tree:
    """Returns each row of `hidden` to its token, and sums each token's rows with `weights`.

    Args:
      hidden: one row, of any width, for each row of `dispatch`'s result. Padding is ignored.
      route: from `dispatch`.
      weights: `[T, k]`, by default all ones. They are never renormalised: dropped and -1 slots
        add zero.
      scales: for quantised `hidden`: `[rows]`, or `[rows, b]` for b equal blocks of columns. They
        apply before the sum. For a pytree, they have its structure, with None for other leaves.

    Returns:
      `[T, width]` in the dtype of `scales`, or else of `hidden`. Each rank sums its own rows for a
      token, and rounds that part to this dtype before it crosses. Floats are summed in at least
      float32, and integers as integers.

    >>> @jax.shard_map(mesh=mesh, in_specs=P("devices"), out_specs=P("devices"))
    ... def f(x, ids):
    ...     tokens, route = jaxcoll.moe.dispatch(x, ids, "devices", num_experts=4)
    ...     hidden = tokens * 10 ** lax.axis_index("devices")
    ...     return jaxcoll.moe.combine(hidden, route, jnp.array([[1.0, 2.0]]))
    >>> print(f(jnp.ones((4, 1)), jnp.array([[0, 1], [3, 2], [2, -1], [1, 1]])).ravel())
    [  21. 1200.  100.   30.]
    """
    _check_route(route, "moe.combine")
    call, leaves, tree = begin("moe.combine", hidden, *route._ranks, name)
    counted.check_rows(leaves, call.op)
    _check_hidden(leaves, route, call)
    given = [] if weights is None else [_weights(weights, route, call)]
    factors = quantised.scales_by_leaf(scales, leaves, tree, given, call.op)
    if not any(
        jnp.issubdtype(x.dtype, np.integer) and s is None
        for x, s in zip(leaves, factors, strict=True)
    ):
        given = [w.astype(slots.wide(w)) for w in given]
    given, places = variance.vary(list(map(variance.whole, given)), call), route._places

    is_single = all(w.dtype == np.float32 for w in given)
    if not route._pairs and is_single and all(map(fused.sums, leaves, factors)):
        return tree.unflatten(
            fused.collect(x, own, places, call.derived(f"leaf {i}") if i else call, *given)
            for i, (x, own) in enumerate(zip(leaves, factors, strict=True))
        )
    pairs = route._pairs or pair_up(places, call, route._capacity)
    dtypes = [(x if own is None else own).dtype for x, own in zip(leaves, factors, strict=True)]
    rows = [
        x if own is None else quantised.scaled(x, own, places, call)
        for x, own in zip(leaves, factors, strict=True)
    ]
    return tree.unflatten(passes.collect(rows, dtypes, pairs, call, *given))


def _check_route(route: Any, op: str) -> None:
    if not isinstance(route, Route):
        raise UsageError(f"{op}: route={route!r:.80} must be the second result of moe.dispatch.")


def _check_align(align: Any, call: Call) -> int:
    align = static_int(align, "align", call.op)
    if not 1 <= align <= _MAX_ALIGN:
        raise UsageError(f"{call.op}: align={align} is not from 1 to 2**20. Use 1 for no padding.")
    return align


def _priority(priority: Any, ids: Array, call: Call) -> Array:
    priority = as_array(priority, call.op, "priority")
    check_computable(priority, call.op, "priority")
    kinds = (np.floating, np.integer, np.bool_)
    if priority.shape != ids.shape or not any(jnp.issubdtype(priority.dtype, k) for k in kinds):
        raise UsageError(
            f"{call.op}: priority is {show(priority)}. Pass real numbers with the shape of "
            f"expert_ids, {list(ids.shape)}."
        )
    return variance.vary([variance.whole(jax.lax.stop_gradient(priority))], call)[0]


def _most_rows(slots: int, local_experts: int, align: int) -> int:
    """That one rank can need. Only an expert with a token has padding."""
    return (slots + min(slots, local_experts) * (align - 1)) // align * align


def _check_experts(x: Array, ids: Array, num_experts: int, call: Call) -> None:
    size = call.group.size
    if ids.ndim != 2 or len(ids) != len(x):
        raise UsageError(
            f"{call.op}: expert_ids is {show(ids)}, but x is {show(x)}. Pass a row of k ids for "
            f"each token, [{len(x)}, k]; for one expert a token, expert_ids[:, None]. If the "
            "tokens span several axes, reshape both to have one."
        )
    if num_experts > _MAX_EXPERTS:
        raise UsageError(
            f"{call.op}: num_experts={num_experts} is past the limit of 2**24. Use fewer, or "
            "route in two levels."
        )
    if num_experts < 1 or num_experts % size:
        raise UsageError(
            f"{call.op}: num_experts={num_experts} must be a positive multiple of the {size} ranks "
            f"of {call.group.name}. Use {max(size, num_experts + -num_experts % size)}."
        )


def _capacity(rank_capacity: int | None, worst: int, align: int, drop: bool, call: Call) -> int:
    given = worst if rank_capacity is None else rank_capacity
    capacity = static_int(given, "rank_capacity", call.op)
    if worst > plan.MAX_ROWS or (drop and min(capacity, worst) * worst >= plan.MAX_PRODUCT):
        raise UsageError(
            f"{call.op}: {worst} rows, n * T * k and any padding, are too many for "
            f"rank_capacity={capacity}. Dispatch the tokens in several parts."
        )
    if not 0 <= capacity <= plan.MAX_ROWS:
        raise UsageError(
            f"{call.op}: rank_capacity={capacity} is not from 0 to 2**31 - 1. Leave it out for "
            "the worst case."
        )
    if 0 < capacity < align:
        raise UsageError(
            f"{call.op}: rank_capacity={capacity} can hold no token, since an expert's rows are "
            f"padded to a multiple of align={align}. Raise rank_capacity, or lower align."
        )
    return capacity


def _check_hidden(leaves: Sequence[Array], route: Route, call: Call) -> None:
    for x in leaves:
        check_computable(x, call.op, "hidden")
        if x.shape[:1] != (route._capacity,) or not jnp.issubdtype(x.dtype, np.number):
            raise UsageError(
                f"{call.op}: hidden is {show(x)}, but it needs {route._capacity} rows of "
                "numbers, as many as dispatch returned. Keep the padding."
            )


def _weights(weights: Any, route: Route, call: Call) -> Array:
    weights, shape = as_array(weights, call.op, "weights"), route._places.ranks.shape
    check_computable(weights, call.op, "weights")
    if weights.shape != shape or jnp.iscomplexobj(weights):
        raise UsageError(
            f"{call.op}: weights is {show(weights)}. Pass real numbers with the shape of "
            f"expert_ids, {list(shape)}."
        )
    return weights
