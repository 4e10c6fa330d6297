"""Every private name of JAX's that jaxcoll uses or patches, and why it has to.

Nothing else imports `jax._src`. tests/test_package.py fails when a release moves one of these.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from jaxcoll._jax import versions

_PE = "interpreters.partial_eval"

USED = {
    "api_util:InternalFloatingPointError": "to tell a repeat by jax_debug_nans from a new call",
    "config:_check_vma": "a call's type depends on it, and lowering rules must turn it off",
    "config:disable_jit": "an eager call is a jitted program even then",
    "core:NamedAxisEffect": "by it, JAX knows the mesh axes that a program uses",
    "core:abstract_token": "the type of a custom call's token",
    "core:extend_axis_env_nd": "a stored call is lowered as in the shard_map that it came from",
    "core:physical_aval": "random keys travel as their bits",
    "core:trace_state_clean": "some methods of a communicator must not be traced",
    "dispatch:prim_requires_devices_during_lowering": "to learn which processes a mesh spans",
    "dispatch:runtime_tokens": "to wait for a thread's last program",
    "distributed:global_state": "its key-value store carries unique ids",
    "effects:control_flow_allowed_effects": "calls on communicators may stand in loops",
    "effects:custom_derivatives_allowed_effects": "and in custom derivatives",
    "effects:remat_allowed_effects": "and under checkpoint",
    "effects:partial_eval_kept_effects": "and are kept in tangent programs",
    "effects:ordered_effects": "and keep their order",
    "effects:shardable_ordered_effects": "and reach their lowering on a mesh, to be refused there",
    "export._export:call_exported_p": "stored calls are lowered when their program is called",
    "export._export:_call_exported_lowering": "after JAX has merged that program into its own",
    "hijax:call_hi_primitive_linearized_p": "a backward rule's place under jax_custom_vjp3",
    "interpreters.ad:ValAccum": "to trace such a rule",
    "interpreters.ad:fancy_transposes": "to run such a rule on zeros",
    f"{_PE}:EffectHandle": "to keep a tangent call that has no results",
    f"{_PE}:_default_dce_rule": "to drop a backward rule that makes no call",
    f"{_PE}:close_jaxpr": "to keep a call in a scan under checkpoint",
    f"{_PE}:move_binders_to_front": "likewise",
    f"{_PE}:partial_eval_jaxpr_nounits": "to split other scans as before",
    "lib:_jax.pjrt_plugin_loaded": "a pass can only be registered for a loaded platform",
    "lib:_jax.register_custom_type": "to register handlers before the CPU back end starts",
    "traceback_util:register_exclusion": "to keep the patches' frames out of the user's errors",
    "xla_bridge:backends_are_initialized": "waiting for pending work must start no back end",
    "xla_bridge:register_plugin_callbacks": "each plug-in has its own table of partitioners",
}

PATCHED = {
    "dispatch:RuntimeTokenSet.block_until_ready": "a failed token would fail every later wait",
    "dispatch:RuntimeTokenSet.get_token_input": "a program must not inherit an earlier one's error",
    "interpreters.mlir:lower_jaxpr_to_module": "shard_map hides the whole program from a rule",
    f"{_PE}:new_eqn_recipe": "checkpoint and cond would drop a tangent call without results",
    "interpreters.pxla:ExecuteReplicated.__call__": "programs take turns, and drop failed tokens",
    "interpreters.pxla:MeshExecutable.create_cpp_call": "its fast path would leave the token out",
    "interpreters.pxla:UnloadedMeshExecutable.build_unsafe_call": "processes raise at one call",
    "interpreters.pxla:UnloadedMeshExecutable.from_hlo": "for enable(), and to meet before tuning",
    "lax.control_flow.loops:_scan_known_hoisting": "scan would move a call out of its loop",
    "pjit:_infer_params": "an exception while tracing gives calls up",
    "pjit:_run_python_pjit": "so does one while compiling or running",
}

# The release from which JAX lacks a name, and jaxcoll does without it.
GONE_FROM = {"lax.control_flow.loops:_scan_known_hoisting": (0, 12, 2)}


def use(name: str) -> Any:
    assert name in USED, name
    return _resolve(name)


def patch(name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in the place of one of JAX's, which it gets as its first argument."""
    assert name in PATCHED, name
    original = _resolve(name)
    owner, _, attribute = name.replace(":", ".").rpartition(".")

    def install(wrapper: Callable[..., Any]) -> None:
        wrapped = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
        setattr(_resolve(owner), attribute, wrapped)

    return install


def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"jax._src.{name}")
    except (AttributeError, ImportError) as error:
        raise versions.unsupported(f" ({error})") from error
