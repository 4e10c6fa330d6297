"""Everything that jaxcoll needs from JAX's private modules."""

# The versions are checked before the imports that depend on them.
# ruff: noqa: E402

import contextlib
import dataclasses
import functools
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxcoll import _core, _log


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


if not (0, 10, 2) <= _release(jax.__version__) < (0, 13):
    raise ImportError(
        f"jaxcoll does not support jax {jax.__version__}. "
        "Install a supported one: pip install 'jax>=0.10.2,<0.13'"
    )
if _release(jaxlib.__version__) < _release(_core.BUILT_WITH_JAXLIB):
    raise ImportError(
        f"jaxcoll was built with the headers of jaxlib {_core.BUILT_WITH_JAXLIB}, which the "
        f"installed jaxlib {jaxlib.__version__} refuses. Upgrade jax, or reinstall jaxcoll."
    )

from jax._src import config, core, dispatch, distributed, effects, hijax, xla_bridge
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import loops
from jax._src.lib.mlir.dialects import hlo

__all__ = ["ad", "batching", "hlo", "mlir", "pe"]

Effect = effects.Effect
Primitive = core.Primitive
ShapedArray = core.ShapedArray
jaxprs_in_params = core.jaxprs_in_params
apply_primitive = dispatch.apply_primitive
is_eager = core.trace_state_clean
physical_aval = core.physical_aval
token_type = core.abstract_token

Axes = frozenset[Hashable]


def live_local_devices() -> list[list[jax.Device]]:
    """This process's devices, back end by back end. Starts no back end."""
    if not xla_bridge.backends_are_initialized():
        return []
    return [backend.local_devices() for backend in xla_bridge.backends().values()]


def distributed_state() -> Any:
    """What `jax.distributed.initialize` has set up."""
    return distributed.global_state


def tracks_variance() -> bool:
    """Whether the enclosing `shard_map` has `check_vma` on."""
    return config._check_vma.value


def honours_invarying() -> bool:
    """Whether `lax.all_gather(to="invarying")` transposes to a slice here."""
    return tracks_variance() or _release(jax.__version__) < (0, 12)


def axis_effects(axes: Iterable[Hashable]) -> set[Any]:
    """The marks by which JAX knows the axes that a program uses. They order nothing."""
    return {core.NamedAxisEffect(axis) for axis in axes}


def with_variance(
    aval: ShapedArray, varying: Axes, unreduced: Axes = frozenset(), reduced: Axes = frozenset()
) -> ShapedArray:
    kind = core.ManualAxisType(varying=varying, unreduced=unreduced, reduced=reduced)
    return aval.update(manual_axis_type=kind)


def with_shape(aval: ShapedArray, shape: Sequence[int]) -> ShapedArray:
    """`aval` with another shape, and replicated over the mesh axes that are not manual."""
    sharding = aval.sharding.update(spec=jax.P(*[None] * len(shape)))
    return aval.update(shape=tuple(shape), sharding=sharding)


def trace_unknown(trace: Any, function: Any, tracers: Sequence[Any]) -> Any:
    """In a partial-evaluation rule: runs `function`, staging only what depends on unknowns."""
    with core.set_current_trace(trace):
        return function(*tracers)


def trace_into(
    ctx: Any, function: Any, avals: Sequence[Any], results: Sequence[Any], *values: Any
) -> Sequence[Any]:
    """In a lowering rule: lowers `function`, which is pure and returns a list."""
    inner = ctx.replace(
        primitive=None,
        avals_in=[with_variance(aval, frozenset()) for aval in avals],
        avals_out=[with_variance(aval, frozenset()) for aval in results],
        tokens_in=mlir.TokenSet(),
        tokens_out=None,
    )
    with config._check_vma(False):
        return mlir.lower_fun(function, multiple_results=True)(inner, *values)


def device_count(ctx: Any) -> int:
    """In a lowering rule: how many devices run the program."""
    context = ctx.module_context.axis_context
    return context.mesh.size if hasattr(context, "mesh") else context.num_devices


def outside_contexts() -> contextlib.AbstractContextManager[Any]:
    """Suspends `jax.disable_jit` and `jax.set_mesh`, at no cost where neither is in force."""
    if config.disable_jit.value or not jax.sharding.get_abstract_mesh().empty:
        return _plain_jit()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _plain_jit() -> Iterator[None]:
    with jax.disable_jit(False), jax.set_mesh(None):
        yield


def declare_ordered(kind: type[Effect], before_dispatch: Callable[[Any], None]) -> None:
    """Makes `kind` an ordered effect that no transformation drops or moves out of a loop.

    Its programs start from a fresh token, so `before_dispatch` has to order them. JAX has no hooks
    for this, and so four of its functions are wrapped. They act as before on other effects.
    """
    effects.ordered_effects.add_type(kind)
    effects.shardable_ordered_effects.add_type(kind)  # So that the lowering is reached, to refuse.
    for allowed in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        allowed.add_type(kind)
        allowed.add_type(_BackwardRule)
    _keep_backward_rules(ad.custom_lin_p, kind)
    _keep_backward_rules(hijax.call_hi_primitive_linearized_p, kind)  # For jax_custom_vjp3.
    tokens = dispatch.RuntimeTokenSet

    @_wraps(tokens, "get_token_input")
    def get_token_input(original: Any, self: Any, effect: Any, devices: Any) -> Any:
        if not isinstance(effect, kind):
            return original(self, effect, devices)
        before_dispatch(effect)
        return _fresh_token(devices[0])

    @_wraps(tokens, "block_until_ready")
    def block_until_ready(original: Any, self: Any) -> None:
        # In jax 0.10 a failed token would stay, and fail every later `jax.effects_barrier`.
        for effect in pending_effects(kind):
            finish_last_program(effect)
        original(self)

    @_wraps(loops, "_scan_known_hoisting")
    def hoist(original: Any, body: Any, consts: Any, residuals: int, *more: Any) -> Any:
        if any(isinstance(effect, kind) for effect in body.effects):
            return body, consts, [False] * residuals, []
        return original(body, consts, residuals, *more)

    @_wraps(pe, "new_eqn_recipe")
    def new_recipe(original: Any, trace: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        # `checkpoint` and `cond` would drop the tangent of a function that has no results.
        recipe = original(trace, inputs, *more, **options)
        if any(isinstance(effect, (kind, _BackwardRule)) for effect in recipe.effects):
            trace.effect_handles.append(pe.EffectHandle(list(inputs), recipe))
        return recipe


@dataclasses.dataclass(frozen=True)
class _BackwardRule(Effect):
    """Stands for the effects of a `custom_vjp`'s backward rule, which is not traced yet."""


def _keep_backward_rules(primitive: Primitive, kind: type[Effect]) -> None:
    """Runs the backward rule of a `custom_vjp` whose result is unused on zeros, if it has `kind`.

    `primitive` holds the rule's place in a tangent program. Only the rule of an unused result is
    traced to find that out, so the others still run just once.
    """
    dce: Any = pe.dce_rules.get(primitive, pe._default_dce_rule)
    fancy = primitive in ad.fancy_transposes
    transposes: Any = ad.fancy_transposes if fancy else ad.primitive_transposes
    transpose = transposes[primitive]

    def has_kind(operands: Sequence[Any], results: Sequence[Any], params: dict[str, Any]) -> bool:
        count = params["num_res"] if "num_res" in params else params["residuals_tree"].num_leaves

        def transposed(*residuals: Any) -> None:
            zeros = [ad.instantiate_zeros(ad.Zero(aval.to_ct_aval())) for aval in results]
            linear = map(ad.ValAccum if fancy else ad.UndefinedPrimal, operands[count:])
            transpose(zeros, *residuals, *linear, **params)

        return any(isinstance(one, kind) for one in _effects_of_rule(transposed, operands[:count]))

    @_wraps(primitive, "abstract_eval")
    def abstract_eval(original: Any, *avals: Any, **params: Any) -> Any:
        results, own = original(*avals, **params)
        return results, {*own, _BackwardRule()}

    def keep_or_drop(used: Sequence[bool], *more: Any) -> Any:
        eqn = more[-1]
        if any(used):
            return dce(used, *more)
        with eqn.ctx.manager:
            if has_kind([x.aval for x in eqn.invars], [y.aval for y in eqn.outvars], eqn.params):
                return [True] * len(eqn.invars), eqn
        return dce(used, *more[:-1], eqn.replace(effects=eqn.effects - {_BackwardRule()}))

    def transpose_as_if_used(cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
        # A rule may skip a symbolic zero, and `vmap` leaves one unbatched.
        if all(type(one) is ad.Zero for one in cotangents):
            avals = [x.aval if hasattr(x, "aval") else jax.typeof(x) for x in operands]
            if has_kind(avals, [zero.aval for zero in cotangents], params):
                cotangents = [ad.instantiate_zeros(zero) for zero in cotangents]
        return transpose(cotangents, *operands, **params)

    pe.dce_rules[primitive] = keep_or_drop
    transposes[primitive] = transpose_as_if_used


def _effects_of_rule(rule: Callable[..., None], avals: Sequence[Any]) -> Iterable[Effect]:
    try:
        return jax.make_jaxpr(rule)(*avals).effects
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        _log.logger.warning(
            "the result of a custom_vjp function is unused, and its backward rule cannot be "
            "traced. If that rule calls a communicator, use the result on every rank. %s",
            error,
        )
    except Exception:
        pass  # Many a rule only raises, to say that its function has no derivative.
    return ()


def _wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))

    return install


@functools.cache
def _fresh_token(device: jax.Device) -> Any:
    with core.eval_context():
        return core.Token(jax.device_put(np.zeros(0, np.bool_), device))


def pending_effects(kind: type[Effect]) -> list[Effect]:
    """The effects for which this thread has dispatched a program that it has not waited for."""
    return [effect for effect in dispatch.runtime_tokens.current_tokens if isinstance(effect, kind)]


def finish_last_program(effect: Effect) -> None:
    """Waits for this thread's last program with `effect`. Its error is raised once only."""
    tokens = dispatch.runtime_tokens
    if (token := tokens.current_tokens.get(effect)) is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        del tokens.current_tokens[effect]
        for device in token._buf.devices():
            tokens.output_runtime_tokens.pop(device, None)
        raise
    del tokens.current_tokens[effect]


def lower_for_each_device_list(primitive: Primitive) -> None:
    """Keeps JAX from reusing a lowering on other devices, and makes it tell us which they are."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def program_being_lowered() -> tuple[str, Any, Sequence[jax.Device]]:
    """In a lowering rule: the program's name, its jaxpr, and its devices by position.

    `shard_map` hides these from the rules inside it, so they are taken from JAX's own frame. A
    program that is being exported has no devices.
    """
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not mlir.lower_jaxpr_to_module.__code__:
        frame = frame.f_back
    assert frame is not None
    name, jaxpr, context = (frame.f_locals[key] for key in ("module_name", "jaxpr", "axis_context"))
    return name, getattr(jaxpr, "jaxpr", jaxpr), context.device_assignment or ()
