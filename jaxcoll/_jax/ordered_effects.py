"""An effect that keeps every call in its place, and the tokens of the programs that have it."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import Effect
from jax.interpreters import mlir, partial_eval

from jaxcoll._jax import private, versions
from jaxcoll._jax.backward_rules import BackwardRule, keep_backward_rules

_HOISTING = "lax.control_flow.loops:_scan_known_hoisting"
_tokens = private.use("dispatch:runtime_tokens")


def declare(kind: type[Effect]) -> None:
    """Makes `kind` an ordered effect that no transformation drops or moves out of a loop.

    Its programs start from a fresh token, so the caller has to order them. JAX has no hooks
    for this, and so some of its functions are wrapped. They act as before on other effects.
    """
    private.use("effects:ordered_effects").add_type(kind)
    private.use("effects:shardable_ordered_effects").add_type(kind)
    for allowed in (
        mlir.lowerable_effects,
        private.use("effects:control_flow_allowed_effects"),
        private.use("effects:custom_derivatives_allowed_effects"),
        private.use("effects:remat_allowed_effects"),
        private.use("effects:partial_eval_kept_effects"),
    ):
        allowed.add_type(kind)
        allowed.add_type(BackwardRule)
    keep_backward_rules(kind)

    @private.patch("dispatch:RuntimeTokenSet.get_token_input")
    def get_token_input(original: Any, self: Any, effect: Any, devices: Any) -> Any:
        if not isinstance(effect, kind):
            return original(self, effect, devices)
        return _fresh_token(devices[0])

    @private.patch("dispatch:RuntimeTokenSet.block_until_ready")
    def block_until_ready(original: Any, self: Any) -> None:
        for effect in pending_effects(kind):
            finish_last_program(effect)
        original(self)

    @private.patch("interpreters.pxla:MeshExecutable.create_cpp_call")
    def create_cpp_call(original: Any, self: Any, *arguments: Any) -> Any:
        effects = getattr(self.unsafe_call, "ordered_effects", ())
        return None if any(isinstance(one, kind) for one in effects) else original(self, *arguments)

    if not versions.at_least(*private.GONE_FROM[_HOISTING]):
        _keep_in_scan(kind)

    handle = private.use("interpreters.partial_eval:EffectHandle")

    @private.patch("interpreters.partial_eval:new_eqn_recipe")
    def new_recipe(original: Any, trace: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        recipe = original(trace, inputs, *more, **options)
        if any(isinstance(effect, (kind, BackwardRule)) for effect in recipe.effects):
            trace.effect_handles.append(handle(list(inputs), recipe))
        return recipe


def _keep_in_scan(kind: type[Effect]) -> None:
    def has_call(body: Any) -> bool:
        return any(isinstance(effect, kind) for effect in body.effects)

    @private.patch(_HOISTING)
    def hoist(original: Any, body: Any, consts: Any, residuals: int, *more: Any) -> Any:
        if has_call(body):
            return body, consts, [False] * residuals, []
        return original(body, consts, residuals, *more)

    split = private.use("interpreters.partial_eval:partial_eval_jaxpr_nounits")

    def split_around_calls(body: Any, unknown: list[bool], *more: Any, **options: Any) -> Any:
        if has_call(body):
            return _hoist_nothing(body, unknown)
        return split(body, unknown, *more, **options)

    # Under `checkpoint`, this rule hoists by a split of its own. Other rules need the real split,
    # so only a copy of this one gets ours.
    rules: Any = partial_eval.partial_eval_jaxpr_custom_rules
    rule = rules[jax.lax.scan_p]
    names = vars(rule.__globals__["pe"]) | {split.__name__: split_around_calls}
    scope = rule.__globals__ | {"pe": types.SimpleNamespace(**names)}
    rules[jax.lax.scan_p] = types.FunctionType(rule.__code__, scope)


def _hoist_nothing(body: Any, stays_in_loop: list[bool]) -> tuple[Any, Any, list[bool], list[Any]]:
    """Splits `body` in an identity on its other inputs, and itself with those inputs first."""
    invariant = [not stays for stays in stays_in_loop]
    avals = list(itertools.compress(body.in_avals, invariant))
    inputs = [core.Var(aval) for aval in avals]
    debug_info = body.jaxpr.debug_info.with_unknown_names()
    close = private.use("interpreters.partial_eval:close_jaxpr")
    identity = close(core.Jaxpr([], inputs, inputs, [], debug_info=debug_info))
    loop = private.use("interpreters.partial_eval:move_binders_to_front")(body, invariant)
    return identity, loop, [True] * len(body.out_avals), avals


@functools.cache
def _fresh_token(device: jax.Device) -> Any:
    with jax.core.eval_context():
        return core.Token(jax.device_put(np.zeros(0, np.bool_), device))


def pending_effects(kind: type[Effect]) -> list[Effect]:
    """The effects for which this thread has dispatched a program that it has not waited for."""
    return [effect for effect in _tokens.current_tokens if isinstance(effect, kind)]


def last_token(effect: Effect) -> Any:
    """That of the program with `effect` which this thread has just dispatched."""
    return _tokens.current_tokens[effect]


def is_ready(token: Any) -> bool:
    """True also if its program has failed."""
    try:
        return token._buf.is_ready()
    except jax.errors.JaxRuntimeError:
        return True


def drop_failed_token(effect: Effect, waits: bool, may_go: Callable[[Exception], bool]) -> None:
    """That of this thread's last program with `effect`. JAX would pass its error on for ever."""
    token = _tokens.current_tokens.get(effect)
    try:
        if token is not None and (waits or is_ready(token)):
            token.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        if may_go(error):
            del _tokens.current_tokens[effect]


def finish_last_program(effect: Effect) -> None:
    """Waits for this thread's last program with `effect`. Its error is raised once only."""
    if (token := _tokens.current_tokens.get(effect)) is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        del _tokens.current_tokens[effect]
        for device in token._buf.devices():
            _tokens.output_runtime_tokens.pop(device, None)
        raise
    del _tokens.current_tokens[effect]
