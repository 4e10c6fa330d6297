"""The fixtures `ranks` and `pair`. backends/__init__.py describes what they are."""

import contextlib
import importlib
import pkgutil

import pytest

from . import backends


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    known = [m.name for m in pkgutil.iter_modules(backends.__path__) if m.name[0] != "_"]
    chosen = metafunc.config.getoption("ranks")
    names = known if chosen == "all" else chosen.split(",")
    if unknown := set(names) - set(known):
        raise pytest.UsageError(f"--ranks: {sorted(unknown)} is not among {known}.")
    metafunc.parametrize("backend", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def backend(request):
    """Gives the `Ranks` for a list of devices, and keeps them."""
    module = importlib.import_module(f"{backends.__name__}.{request.param}")
    started = {}

    def ranks_on(devices):
        if len(devices) not in started:
            started[len(devices)] = stack.enter_context(module.start(devices))
        return started[len(devices)]

    with contextlib.ExitStack() as stack:
        yield ranks_on


@pytest.fixture
def ranks(backend, mesh):
    """As many ranks as `mesh` has devices."""
    return backend(list(mesh.devices))


@pytest.fixture
def pair(backend, mesh):
    """Two ranks."""
    if mesh.size < 2:
        pytest.skip("needs 2 devices")
    return backend(list(mesh.devices[:2]))
