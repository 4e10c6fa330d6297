"""Carries the C++ core's log records to the logger "jaxcoll"."""

import atexit
import functools
import logging
import os
import threading

from jaxcoll import _config, _core

logger = logging.getLogger("jaxcoll")


def _forward(descriptor: int) -> None:
    pending = b""
    while chunk := os.read(descriptor, 1 << 16):
        *records, pending = (pending + chunk).split(b"\0")
        for record in records:
            if not record:
                return
            logger.log(record[0], "%s", record[1:].decode(errors="replace"))


@functools.cache
def start() -> None:
    level = _config.log_level()
    if level is not None:
        logger.setLevel(level)
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("jaxcoll %(levelname)s: %(message)s"))
            logger.addHandler(handler)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    thread = threading.Thread(target=_forward, args=(reader,), name="jaxcoll-log", daemon=True)
    thread.start()
    _core.set_log_pipe(writer)

    @atexit.register
    def flush() -> None:
        if thread.is_alive():
            os.set_blocking(writer, True)
            os.write(writer, b"\0")
            thread.join(timeout=1)
