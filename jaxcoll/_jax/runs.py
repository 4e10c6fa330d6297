"""A view of each attempt to trace, compile or run a jitted function. JAX has no hooks for them."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util

from jaxcoll._jax import private

# JAX calls a function again while it handles this, to find the NaN's source.
InvalidValue = private.use("api_util:InternalFloatingPointError")
_tokens = private.use("dispatch:runtime_tokens")


def around_jit(around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Has `around(function, go_on)` trace each jitted function, and compile and run it."""

    @private.patch("pjit:_infer_params")
    def trace(original: Any, /, *arguments: Any) -> Any:
        return around(arguments[0], functools.partial(original, *arguments))

    @private.patch("pjit:_run_python_pjit")
    def run(original: Any, /, *arguments: Any) -> Any:
        return around(arguments[2], functools.partial(original, *arguments))

    # Or JAX would take these frames for the user's, in every program's locations and errors.
    for path in (os.path.dirname(__file__), around.__code__.co_filename):
        source_info_util.register_exclusion(path)
        private.use("traceback_util:register_exclusion")(path)


def around_execution(around: Callable[[list[Any], list[Any], Callable[[], Any]], Any]) -> None:
    """Has `around(marks, ordered_effects, go_on)` dispatch each program with ordered effects."""

    @private.patch("interpreters.pxla:ExecuteReplicated.__call__")
    def execute(original: Any, self: Any, /, *arguments: Any) -> Any:
        if not self.ordered_effects:
            return original(self, *arguments)
        go_on = functools.partial(original, self, *arguments)
        return around(self.keepalive or [], self.ordered_effects, go_on)


def await_spanning_cpu_runs(target: str) -> None:
    """Makes the call of a CPU program of several processes wait for its run, and raise its error.

    That holds for the programs with a custom call to `target`, however they were loaded.
    """

    @private.patch("interpreters.pxla:UnloadedMeshExecutable.build_unsafe_call")
    def build(original: Any, self: Any) -> Any:
        execute = original(self)
        if self.backend.platform != "cpu" or self.device_list.is_fully_addressable:
            return execute
        modules = self.xla_executable.hlo_modules()
        if not any(target.encode() in one.as_serialized_hlo_module_proto() for one in modules):
            return execute
        execute.has_unordered_effects = True  # For a token from each device, whatever it returns.
        # JAX's fast dispatch bypasses only a callable of its own class.
        return functools.partial(_run_to_the_end, execute)


def _run_to_the_end(execute: Any, *arguments: Any) -> Any:
    """A failure leaves no token behind, just as if XLA had raised it within the dispatch."""
    results = execute(*arguments)
    ends = [_tokens.output_runtime_tokens.pop(d) for d in execute.xla_executable.local_devices()]
    try:
        jax.block_until_ready(results)  # Unlike the wait for a token, Ctrl-C can end this one.
        for end in ends:
            end.block_until_ready()
    except jax.errors.JaxRuntimeError:
        for effect in execute.ordered_effects:
            del _tokens.current_tokens[effect]
        raise
    return results


class Mark:
    """Stands in a program with calls of ours."""


def mark_program(ctx: Any, mark: Mark) -> None:
    """In a lowering rule: gives `around_execution` a mark, once however often it is asked."""
    if mark not in ctx.module_context.keepalives:
        ctx.module_context.add_keepalive(mark)


def never_repeat(function: Any) -> None:
    """Has `jax_debug_nans` raise for the jitted `function`, without calling it again."""
    function._apply_primitive = True
