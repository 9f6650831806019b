"""The program that runs in a toolchain's Python. It must run on 3.10, and can't import Weightsmith.

It is sent a function and its arguments, and answers with the result. If the result is itself a function, each
later message calls that one.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import site
import sys
import traceback
from typing import IO, Any


class _Pickler(pickle.Pickler):
    """Pickles paths and arrays in a form that other versions of Python and NumPy can read."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return str, (os.fspath(value),)
        if hasattr(type(value), "__array__"):
            import numpy as np

            array = np.asarray(value)
            return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))
        return NotImplemented


def send(pipe: IO[bytes], message: object) -> None:
    _Pickler(pipe, protocol=5).dump(message)
    pipe.flush()


def describe() -> tuple[str, str, str, list[str]]:
    # Python leaves the user's site-packages off its path until something is installed there.
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return "{}.{}".format(*sys.version_info), sys.executable, sys.prefix, [*own, *sys.path]


def _start(file: str, name: str, data: dict[str, Any]) -> Any:
    spec = importlib.util.spec_from_file_location("_toolchain", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)(**data)


def _failure(error: BaseException) -> tuple[str, list[str]]:
    traceback.print_exc()
    while error.__cause__ is not None and type(error) is not NotImplementedError:
        error = error.__cause__
    words = error.args if type(error) is NotImplementedError else [error]
    return type(error).__name__, [str(word) for word in words]


def main() -> None:
    # Move the pipes to other descriptors, so that what the tools print can't corrupt the replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    function: Any = _start
    while requests.peek(1):
        try:
            result = function(*pickle.load(requests))
        except Exception as error:
            send(replies, (_failure(error), None))
            continue
        if callable(result):
            function, result = result, None
        send(replies, (None, result))


if __name__ == "__main__":
    main()
