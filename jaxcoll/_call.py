"""The parameter that every primitive carries: who calls what, and from where."""

import dataclasses
import functools
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcoll import _group
from jaxcoll._errors import UsageError
from jaxcoll._group import Group, IndexGroups

_LIBRARY_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (__file__, jax.__file__))


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    group: Group
    op: str  # The function that the user called.
    source: str  # "train.py:88"
    # Its pytree, as text that is equal between processes. Empty for a bare array.
    tree: str = ""
    # How it derives from what the user called: "tangent", then "transpose", and so on.
    roles: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return " ".join([repr(self.group), *self.roles])

    def derived(self, role: str) -> "Call":
        return dataclasses.replace(self, roles=(*self.roles, role))

    def averaged(self) -> "Call":
        """A mean travels as a sum, and must not match one."""
        return self.derived("for a mean")


def user_line() -> str:
    """Without its folder, which may differ between processes that must compile the same program."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    if frame is None:
        return "unknown line"
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@functools.lru_cache(maxsize=1024)
def describe_tree(tree: Any) -> str:
    """Node types and dictionary keys. Other node data may hold addresses, so it is left out."""
    node = tree.node_data()
    if node is None:
        return "*"
    children = [describe_tree(child) for child in tree.children()]
    kind, data = node
    if kind is dict:
        keys = [repr(key) if isinstance(key, str | int) else type(key).__name__ for key in data]
        return "{" + ", ".join(map(": ".join, zip(keys, children, strict=True))) + "}"
    if kind is list:
        return f"[{', '.join(children)}]"
    return f"{'' if kind is tuple else kind.__name__}({', '.join(children)})"


def _borrow(leaf: Any, op: str) -> Array:
    """Another library's array, such as CuPy's. JAX copies it only if it is not aligned."""
    try:
        return jax.dlpack.from_dlpack(leaf)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise UsageError(
            f"{op}: x holds a {type(leaf).__module__}.{type(leaf).__name__} that JAX cannot take "
            f"through DLPack ({error}). Make it contiguous, or convert it to a JAX array."
        ) from error


def as_array(leaf: Any, op: str) -> Array:
    if isinstance(leaf, Array):
        return leaf
    if hasattr(leaf, "__dlpack__") and not isinstance(leaf, np.ndarray):
        return _borrow(leaf, op)
    try:
        return jnp.asarray(leaf)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"{op}: x must be an array or a pytree of arrays, but it holds {leaf!r:.80}, "
            f"of type {type(leaf).__name__}."
        ) from error


def begin(
    op: str, x: Any, group: Any, index_groups: IndexGroups
) -> tuple[Call, Sequence[Array], Any]:
    """What every op starts with: its call, the leaves of `x`, and their tree."""
    resolved = _group.resolve(group, op, index_groups)
    leaves, tree = jax.tree.flatten(x)
    structure = describe_tree(tree)
    call = Call(resolved, op, user_line(), "" if structure == "*" else structure)
    return call, [as_array(leaf, op) for leaf in leaves], tree
