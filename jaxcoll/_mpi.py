"""Where Python packages put an MPI library."""

import functools
import os
import site
import sys

from jaxcoll import _core

_LIBRARIES = {"MPICH": "libmpi.so.12", "Open MPI": "libmpi.so.40"}


@functools.cache
def locate() -> None:
    """Tells the mpi transport where to look, if the process has loaded no MPI by then.

    The cluster's own library, on LD_LIBRARY_PATH, comes before a wheel's or conda's.
    """
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    folders += [os.path.join(prefix, "lib") for prefix in (sys.prefix, site.getuserbase())]
    for key, name in _LIBRARIES.items():
        paths = [os.path.join(folder, name) for folder in folders]
        _core.set_library_paths(key, [path for path in paths if os.path.exists(path)])
