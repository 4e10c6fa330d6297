"""The settings, and the variables that set them."""

import dataclasses
import functools
import logging
import numbers
import os
from typing import Any, Literal, Self, get_args

from jaxcoll import _core
from jaxcoll._errors import UsageError

# Through it, a rank tells `jaxcoll run` that it has shrunk a communicator.
SHRINK_PIPE = "JAXCOLL_SHRINK_PIPE"

Transport = Literal["auto", "nccl", "direct", "host", "mpi", "xla"]
TRANSPORTS = get_args(Transport)


@dataclasses.dataclass(frozen=True)
class Settings:
    timeout: float = 600.0
    checks: bool = True
    command_buffers: bool | str = "auto"
    transport: str = "auto"
    max_sms: int | str = "auto"
    late_errors: bool = False


def parse_timeout(value: Any, where: str) -> float:
    try:
        seconds = float(value) if isinstance(value, str | numbers.Real) else 0.0
    except ValueError:
        seconds = 0.0
    if isinstance(value, bool) or not seconds > 0:
        raise UsageError(f"{where}={value!r} is not a positive number of seconds.")
    return seconds


def _parse_switch(value: Any, where: str) -> bool:
    if not isinstance(value, bool) and value not in ("on", "off"):
        raise UsageError(f'{where}={value!r} must be "on" or "off".')
    return value in (True, "on")


def _parse_capture(value: Any, where: str) -> bool | str:
    if not isinstance(value, bool) and value not in ("auto", "on", "off"):
        raise UsageError(f'{where}={value!r} must be "auto", "on" or "off".')
    return value if value == "auto" else _parse_switch(value, where)


def _parse_transport(value: Any, where: str) -> str:
    if value not in TRANSPORTS:
        raise UsageError(f"{where}={value!r} must be one of {', '.join(TRANSPORTS)}.")
    return value


def _parse_sms(value: Any, where: str) -> int | str:
    text = str(value) if isinstance(value, str | numbers.Integral) else ""
    if text != "auto" and not (text.isdecimal() and 0 < int(text) < 2**31):
        raise UsageError(
            f'{where}={value!r} must be "auto" or a positive number of multiprocessors.'
        )
    return text if text == "auto" else int(text)


_PARSERS = {
    "timeout": parse_timeout,
    "checks": _parse_switch,
    "command_buffers": _parse_capture,
    "transport": _parse_transport,
    "max_sms": _parse_sms,
    "late_errors": _parse_switch,
}
_configured: dict[str, Any] = {}


@functools.cache
def settings() -> Settings:
    values = dict(_configured)
    for name, parser in _PARSERS.items():
        if name not in values and (text := variable(name)):
            values[name] = parser(text, f"JAXCOLL_{name.upper()}")
    current = Settings(**values)
    _core.set_mesh_timeout(current.timeout)
    return current


def variable(name: str) -> str | None:
    """The text of JAXCOLL_<NAME>, for a setting or for another variable of the manual."""
    return os.environ.get(f"JAXCOLL_{name.upper()}", "").strip() or None


def gpu_environment() -> tuple[str, bool, bool]:
    """Other libraries' variables that bear on `direct`, as `Environment` in cc/runtime/gpu has."""
    allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") or "default"
    return (
        os.environ.get("NCCL_HOSTID", ""),
        allocator.lower() in ("default", "bfc"),
        os.environ.get("NCCL_P2P_DISABLE") != "1",
    )


def socket_interfaces() -> str:
    """NCCL's choice of network interfaces, which the control plane follows."""
    return os.environ.get("NCCL_SOCKET_IFNAME", "").strip()


def log_level() -> int | None:
    name = variable("log")
    if not name:
        return None
    if name.lower() not in ("debug", "info", "warning", "error"):
        raise UsageError(f"JAXCOLL_LOG={name!r} must be one of debug, info, warning, error.")
    return logging.getLevelNamesMapping()[name.upper()]


class Previous(dict[str, Any]):
    """Settings, which a `with` block restores at its end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        configure(**self)


def configure(
    *,
    timeout: float | None = None,
    checks: Literal["on", "off"] | bool | None = None,
    command_buffers: Literal["auto", "on", "off"] | bool | None = None,
    transport: Transport | None = None,
    max_sms: int | Literal["auto"] | None = None,
    late_errors: Literal["on", "off"] | bool | None = None,
) -> Previous:
    """Changes the settings that are given, which then override their environment variables.

    They apply to groups made afterwards. A mesh group is made when a call is traced, so a function
    that `jit` has cached keeps its settings; only `timeout` reaches those at once.

    Returns:
      The previous settings. `configure(**previous)` restores them, as does leaving
      `with configure(...):`.
    """
    given = dict(locals())
    changes = {
        name: _PARSERS[name](value, f"configure: {name}")
        for name, value in given.items()
        if value is not None
    }
    previous = Previous(dataclasses.asdict(settings()))
    _configured.update(changes)
    settings.cache_clear()
    settings()
    return previous
