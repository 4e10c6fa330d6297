"""What gives data its meaning is compared between ranks, and no value is narrowed in silence."""

import collections
import dataclasses
import enum
import functools
import logging
import os
import threading
import types
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcoll

from .common import assert_errors, error_of

X = np.float32(1)


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, static, value=X):
        self.static, self.value = static, value

    def tree_flatten(self):
        return [self.value], self.static

    @classmethod
    def tree_unflatten(cls, static, leaves):
        return cls(static, *leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Length:
    value: object
    unit: str = dataclasses.field(metadata={"static": True})


class Phase(enum.IntEnum):
    TRAIN = 0
    TEST = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    process: int = dataclasses.field(default_factory=os.getpid, compare=False)


class Label:
    """Equal by its text alone."""

    def __init__(self, text):
        self._text, self.process, self._hash = text, os.getpid(), hash((text, os.getpid()))

    def __eq__(self, other):
        return self._hash == other._hash and self._text == other._text

    def __hash__(self):
        return self._hash


class Serial:
    def __init__(self):
        self.id = os.getpid()

    def __eq__(self, other):
        return self.id == other.id


def ordered(*keys):
    return collections.OrderedDict.fromkeys(keys, X)


def named(fields):
    return collections.namedtuple("Totals", fields)(X, X)


# From whether the rank is the odd one to its tree, then a part of each tree's text.
DIFFERENT = {
    "order": (lambda odd: ordered(*sorted(["loss", "count"], reverse=odd)), "{'loss", "{'count"),
    "defaultdict": (lambda odd: collections.defaultdict(int, {"ab"[odd]: X}), "'a'", "'b'"),
    "namedtuple": (lambda odd: named("b a" if odd else "a b"), "<a, b>", "<b, a>"),
    "dataclass": (lambda odd: Length(X, "km" if odd else "m"), "'m'", "'km'"),
    "tuple keys": (lambda odd: {("w", 3 + odd): X}, "('w', 3)", "('w', 4)"),
    "float keys": (lambda odd: {0.5 + odd: X}, "0.5", "1.5"),
    "enum keys": (lambda odd: {Phase(odd): X}, "Phase.TRAIN", "Phase.TEST"),
    "function keys": (lambda odd: ordered(*[min, max][:: 1 - 2 * odd]), "{min", "{max"),
    "dtype": (lambda odd: Node(jnp.bfloat16 if odd else np.dtype("f2")), "[float16", "bfloat16"),
    "set": (lambda odd: Node(frozenset("ac" if odd else "ab")), "'b'", "'c'"),
    "unhashable": (lambda odd: Node({"axes": [7 + odd]}), "(7)", "(8)"),
    "view of keys": (lambda odd: Node(dict.fromkeys("ba" if odd else "ab").keys()), "('a", "('b"),
    "array": (lambda odd: Node(np.array([5, 6 + odd])), "(5, 6)", "(5, 7)"),
    "large array": (lambda odd: Node(np.arange(2000) == 900 + odd), "bool[2000]"),
    "static dataclass": (lambda odd: Node(Settings(0.5 + odd)), "rate=0.5", "rate=1.5"),
    "object with ==": (lambda odd: Node(Label("ab"[odd])), "'a'", "'b'"),
    "namespace": (lambda odd: Node(types.SimpleNamespace(k=2 + odd)), "k=2", "k=3"),
    "treedef": (lambda odd: Node(jax.tree.structure({"ab"[odd]: 0})), "'a'", "'b'"),
    "spec": (lambda odd: Node(jax.P("ab"[odd])), "'a'", "'b'"),
    "key type": (lambda odd: jax.random.key(0, impl="unsafe_rbg" if odd else "rbg"), "<urbg>"),
}


def broadcast(tree, comm):
    return jaxcoll.broadcast(tree, comm)


def message(tree, comm):
    """From rank 1 to rank 2."""
    if comm.rank == 1:
        jaxcoll.send(tree, comm, 2)
    if comm.rank == 2:
        jaxcoll.recv(tree, comm, 1)


@pytest.mark.parametrize("what", DIFFERENT)
def test_trees_that_differ_in(trio, what):
    def rank(comm):
        tree = DIFFERENT[what][0](comm.rank == 2)
        return error_of(broadcast, tree, comm), error_of(message, tree, comm)

    collective, messages = zip(*trio.run(rank), strict=True)
    assert_errors([*collective, *messages[1:]], jaxcoll.MismatchError, *DIFFERENT[what][1:])


def alike(rank):
    """Static data that means the same on all ranks."""
    cycle = ["start"]
    cycle.append(cycle)
    words = [f"word{i}" for i in range(20)]
    own = [print, lambda: rank, functools.partial(int, rank)][rank]
    logger = logging.getLogger(f"rank{rank}" if rank else None)
    return [
        *(own, logger, object(), threading.Lock(), uuid.uuid4(), Serial(), repr(object())),
        *(Settings(0.5), Label("a"), cycle, float("nan"), jax.devices()[0]),
        set(words[rank:] + words[:rank]),
        dict.fromkeys(words[rank:] + words[:rank]),
        [1, True, 1.0][rank],
        [3, np.int64(3), np.float32(3)][rank],
        [np.float32, jnp.float32, np.dtype("float32")][rank],
    ]


def test_what_belongs_to_a_process_is_not_compared(trio):
    def rank(comm):
        tree = [Node(static, X * comm.rank) for static in alike(comm.rank)]
        message(tree, comm)
        jaxcoll.replicate(tree, comm, like=tree)
        return {float(node.value) for node in jaxcoll.allreduce(tree, comm)}

    assert trio.run(rank) == [{3.0}] * 3


def test_static_data_is_read_at_each_call(trio):
    def rank(comm):
        tree = Node(["a"])
        first = error_of(broadcast, tree, comm)
        tree.static[0] = "b" if comm.rank else "a"
        return first, error_of(broadcast, tree, comm)

    first, second = zip(*trio.run(rank), strict=True)
    assert first == (None,) * 3
    assert_errors(second, jaxcoll.MismatchError, "'a'", "'b'")


@pytest.mark.parametrize("call", [broadcast, message])
def test_error_shows_where_long_trees_differ(trio, call):
    def rank(comm):
        tree = {f"layer{i:03}": X for i in range(300)}
        renamed, reshaped = dict(tree), dict(tree)
        if comm.rank == 2:
            renamed["layer217_bias"] = renamed.pop("layer217")
            reshaped["layer217"] = np.ones(1, np.float32)
        return error_of(call, renamed, comm), error_of(call, reshaped, comm)

    _, usual, odd = trio.run(rank)
    assert_errors(usual[:1], jaxcoll.MismatchError, "'layer217': *")
    assert_errors(odd[:1], jaxcoll.MismatchError, "'layer217_bias': *")
    assert_errors(usual[1:], jaxcoll.MismatchError, "leaf 217 is float32[]")
    assert_errors(odd[1:], jaxcoll.MismatchError, "leaf 217 is float32[1]")
    assert max(len(str(error)) for error in (*usual, *odd)) < 3000  # The whole text has 12,000.


def test_arguments_that_give_meaning_are_compared(trio):
    def rank(comm):
        odd = comm.rank == 2
        x, ids = np.ones((2, 4), np.float32), [[0], [1]]
        rows, route = jaxcoll.moe.dispatch(x, ids, comm, num_experts=3)
        return [
            error_of(jaxcoll.allreduce, X, comm, op="mean" if odd else "sum"),
            error_of(jaxcoll.allreduce, X.astype("f2" if odd else "f4"), comm, op="mean"),
            error_of(jaxcoll.moe.dispatch, x, ids, comm, num_experts=6 if odd else 3),
            error_of(jaxcoll.moe.combine, rows, route, rows[:2, :1] if odd else None),
            *(
                error_of(
                    jaxcoll.moe.dispatch, x, ids, comm, num_experts=3, on_overflow="drop", **options
                )
                for option in ({"align": 2}, {"priority": x[:, :1]}, {"wire_dtype": "float8_e5m2"})
                for options in [option if odd else {}]
            ),
        ]

    parts = ["op=mean", "of float16", "int32[6]", "weight", "align=2", "priority", "float8_e5m2"]
    for errors, part in zip(zip(*trio.run(rank), strict=True), parts, strict=True):
        assert_errors(errors, jaxcoll.MismatchError, part)


def test_wide_numbers_keep_their_value_or_are_refused(trio):
    def rank(comm):
        refusals = [
            error_of(jaxcoll.allreduce, np.int64(3_000_000_000), comm),
            error_of(jaxcoll.allreduce, 1_000_000_000, comm),
            error_of(jaxcoll.exchange, {comm.rank: 2**40}, {comm.rank: 0}, comm),
        ]
        with jax.enable_x64(True):
            wide = jaxcoll.allreduce(np.int64(3_000_000_000 + comm.rank), comm).item()
        largest = jaxcoll.allreduce(2**31 - 1 - comm.rank, comm, op="max").item()
        rounded = jaxcoll.allreduce(np.array([0.1, 1e-60, np.inf]) * (comm.rank + 1), comm)
        np.testing.assert_allclose(rounded, [0.6, 0, np.inf], 1e-6)
        return refusals, wide, largest

    for refusals, wide, largest in trio.run(rank):
        assert_errors(refusals, jaxcoll.UsageError, "x64")
        assert (wide, largest) == (9_000_000_003, 2**31 - 1)


def test_placeholders_may_hold_anything(trio):
    def rank(comm):
        x = {"a": np.arange(3.0) if comm.rank == 1 else np.full(3, 1e300)}
        message(x, comm)
        everything, piece = jaxcoll.broadcast(x, comm, root=1), jaxcoll.scatter(x, comm, root=1)
        return everything["a"].tolist(), piece["a"].item()

    assert trio.run(rank) == [([0, 1, 2], rank) for rank in range(3)]
