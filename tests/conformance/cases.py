"""Cases, and how many of them run as one program: compiling is most of the suite's time."""

import dataclasses
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoll
import reference

CAN_RAISE = os.environ.get("JAXCOLL_TRANSPORT") != "xla"
MODES = ("raise", "drop") if CAN_RAISE else ("drop",)


@dataclasses.dataclass
class Case:
    name: str
    function: Callable  # function(group, *arguments), on one rank
    arguments: tuple  # arguments[i][rank]
    expected: list  # expected[rank]
    tolerance: float = 0  # 0 compares bits


class Call:
    """An op with its arguments, but for `x` and `group`.

    `shape` is that of `x`. `counts` holds the arguments that differ by rank, and are traced.
    """

    def __init__(self, name, shape, counts=None, **options):
        self.name, self.shape, self.options = name, tuple(shape), options
        self.counts = {key: np.asarray(value, np.int32) for key, value in (counts or {}).items()}

    def __str__(self):
        options = "".join(f", {key}={value}" for key, value in self.options.items())
        counts = "".join(f", {key}={value.tolist()}" for key, value in self.counts.items())
        return f"{self.name}({list(self.shape)}{options}{counts})"

    def counts_by_rank(self, n):
        return [{key: value[rank] for key, value in self.counts.items()} for rank in range(n)]

    def __call__(self, group, x, counts):
        return getattr(jaxcoll, self.name)(x, group=group, **counts, **self.options)

    def data(self, group, x, counts):
        """The result without the counts that come with it."""
        result = self(group, x, counts)
        return result[0] if self.counts else result

    def expect(self, xs, **changes):
        """The reference's result for each rank, where `xs` has a pytree for each."""
        arguments = {**self.options, **self.counts, **changes}
        arguments.pop("on_overflow", None)
        arguments.pop("recv_counts", None)
        structure = jax.tree.structure(xs[0])
        by_leaf = [
            getattr(reference, self.name)(list(leaf), **arguments)
            for leaf in zip(*map(jax.tree.leaves, xs), strict=True)
        ]
        by_rank = list(zip(*by_leaf, strict=True))
        if self.counts:
            return [(structure.unflatten([y for y, _ in ys]), ys[0][1]) for ys in by_rank]
        return [structure.unflatten(ys) for ys in by_rank]

    def expect_data(self, xs, **changes):
        return [y[0] if self.counts else y for y in self.expect(xs, **changes)]

    def expect_tangent(self, xs):
        return self.expect_data(xs, **({"fill_value": 0} if self.counts else {}))

    def expect_cotangent(self, xs, cotangents):
        return reference.transpose(self.expect_tangent, xs, cotangents)

    @property
    def reduces(self):
        return "reduce" in self.name

    @property
    def tolerance(self):
        return 1e-6 if self.options.get("op") == "mean" else 0

    def case(self, xs):
        arguments = (xs, self.counts_by_rank(len(xs)))
        return Case(str(self), self, arguments, self.expect(xs), self.tolerance)


def numbers(n, shape, dtype=np.float32, seed=0, limit=100):
    """An array for each rank, of whole numbers from 1 to `limit`: their sums are exact."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.integers(1, limit + 1, shape)).astype(dtype) for _ in range(n)]


def bit_patterns(n, shape, dtype, seed=0):
    """An array for each rank, of random bits: NaNs with payloads and subnormals among them."""
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(seed)
    raw = rng.integers(0, _byte_mask(dtype) + 1, (n, *shape, dtype.itemsize), np.uint8)
    return [x.view(dtype).reshape(shape) for x in raw]


def _byte_mask(dtype):
    bits = 1 if dtype == np.bool_ else jax.dtypes.itemsize_bits(dtype)
    return (1 << min(bits, 8)) - 1


def _bits(x):
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8) & _byte_mask(x.dtype)


def difference(actual, expected, tolerance=0):
    """Says how two pytrees differ, or returns None."""
    if jax.tree.structure(actual) != jax.tree.structure(expected):
        return f"got {jax.tree.structure(actual)}, expected {jax.tree.structure(expected)}"
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        a, e, leaf = np.asarray(a), np.asarray(e), jax.tree_util.keystr(path)
        if (a.dtype, a.shape) != (e.dtype, e.shape):
            return f"{leaf} got {a.dtype}{list(a.shape)}, expected {e.dtype}{list(e.shape)}"
        if tolerance and jnp.issubdtype(e.dtype, jnp.inexact):
            wide_a, wide_e = a.astype(complex).ravel(), e.astype(complex).ravel()
            wrong = ~np.isclose(wide_a, wide_e, tolerance, tolerance, equal_nan=True)
        else:
            wrong = (_bits(a) != _bits(e)).reshape(-1, e.itemsize).any(axis=1)
        if wrong.any():
            at = np.flatnonzero(wrong)
            return (
                f"{leaf} {len(at)} of {e.size} {e.dtype} elements differ: at {at[:6]} "
                f"got {a.ravel()[at[:6]]}, expected {e.ravel()[at[:6]]}"
            )
    return None


def assert_same(actual, expected, tolerance=0):
    __tracebackhide__ = True
    found = difference(actual, expected, tolerance)
    assert found is None, found


def check(ranks, cases, *, x64=False):
    """Runs all the cases in one program, and reports each one that is wrong."""
    __tracebackhide__ = True
    cases = list(cases)
    assert cases
    functions = [(case.name, case.function) for case in cases]

    def program(group, arguments):
        results = []
        for (name, function), own in zip(functions, arguments, strict=True):
            try:
                results.append(function(group, *own))
            except Exception as error:
                error.add_note(f"in the case {name}")
                raise
        return results

    arguments = [
        [[argument[rank] for argument in case.arguments] for case in cases]
        for rank in range(ranks.size)
    ]
    results = ranks.run(program, arguments, x64=x64)
    failures = []
    for i, case in enumerate(cases):
        for rank, result in enumerate(results):
            if found := difference(result[i], case.expected[rank], case.tolerance):
                failures.append(f"{case.name} on rank {rank}: {found}")
                break
    assert not failures, "\n".join([f"{len(failures)} of {len(cases)} are wrong", *failures[:12]])
