"""`explain`: a table of a compiled program's collectives."""

import dataclasses

import jax

from jaxcoll._errors import UsageError

_SHOWN_CHARACTERS = 28


@dataclasses.dataclass(frozen=True)
class Collective:
    op: str
    bytes: int  # On one device, of its operands or its results, whichever is more.
    groups: tuple[tuple[int, ...], ...]  # The devices' positions in the flattened mesh.
    source: str
    overlaps: bool
    runner: str  # "jaxcoll" or "XLA".
    reason: str = ""  # Why it is XLA's.


class Explanation(tuple[Collective, ...]):
    """Prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "The program has no collectives."
        table = [("op", "bytes", "groups", "source", "overlaps", "run by"), *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _cells(row: Collective) -> tuple[str, ...]:
    groups = " ".join("{" + ",".join(map(str, group)) + "}" for group in row.groups)
    if len(groups) > _SHOWN_CHARACTERS:
        groups = f"{len(row.groups)} of {len(row.groups[0])}: {groups[:_SHOWN_CHARACTERS]}..."
    runner = f"{row.runner}: {row.reason}" if row.reason else row.runner
    return row.op, f"{row.bytes:,}", groups, row.source, "yes" if row.overlaps else "no", runner


def explain(compiled: jax.stages.Compiled) -> Explanation:
    """The collectives of `jax.jit(f).lower(...).compile()`, and who runs each.

    The result prints as a table. It is also a sequence, whose items have `op`, `bytes`, `groups`,
    `source`, `overlaps`, `runner` ("jaxcoll" or "XLA") and, for XLA's, `reason`. A collective in a
    loop is listed once.

    >>> x = jax.device_put(jnp.arange(8), jax.NamedSharding(mesh, P("devices")))
    >>> [(one.op, one.runner) for one in jaxcoll.explain(jax.jit(jnp.sum).lower(x).compile())]
    [('allreduce', 'XLA')]
    """
    if not isinstance(compiled, jax.stages.Compiled):
        raise UsageError(
            f"explain: compiled={compiled!r:.80} is not a compiled program. Pass "
            "jax.jit(f).lower(*arguments).compile()."
        )
    from jaxcoll._takeover import listing  # Importing protobuf takes a while.

    [module] = compiled.runtime_executable().hlo_modules()  # type: ignore[union-attr]
    devices = max(
        (one.num_devices for one in jax.tree.leaves(compiled.output_shardings)), default=1
    )
    rows = listing.of(module.as_serialized_hlo_module_proto(), devices)
    return Explanation(Collective(*row) for row in rows)
