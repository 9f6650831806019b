"""The program that runs in a toolchain's Python. It must run on 3.10, and can't import Weightsmith.

It is sent a function and its arguments, and answers with the result. If the result is itself a function, each
later message calls that one. Each reply is a pair of a failure and a result, one of which is None.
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
    """Write one message. Both processes use this."""
    _Pickler(pipe, protocol=5).dump(message)
    pipe.flush()


def describe() -> tuple[str, str, str, list[str]]:
    """The fields of this Python's `Installation`."""
    path = list(sys.path)
    if site.ENABLE_USER_SITE:
        # Python leaves the user's site-packages off its path until something is installed there.
        path.insert(0, site.getusersitepackages())
    return f"{sys.version_info.major}.{sys.version_info.minor}", sys.executable, sys.prefix, path


def _call_in_file(file: str, name: str, data: dict[str, Any]) -> Any:
    """Load the module at `file`, and call its function `name`."""
    spec = importlib.util.spec_from_file_location("_toolchain", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return getattr(module, name)(**data)


def _describe_error(error: BaseException) -> tuple[str, list[str], tuple[str, str] | None]:
    """The type's name and the message of the root cause, and the node that the tool was working on.

    A NotImplementedError gives its arguments in place of a message.
    """
    node = _node_in_hand(error)
    while error.__cause__ is not None and type(error) is not NotImplementedError:
        error = error.__cause__
        node = _node_in_hand(error) or node
    if type(error) is NotImplementedError:
        return "NotImplementedError", [str(argument) for argument in error.args], node
    return type(error).__name__, [str(error)], node


def _node_in_hand(error: BaseException) -> tuple[str, str] | None:
    """The operator and the module's path of the torch.fx node in the innermost frame that has one."""
    fx = sys.modules.get("torch.fx")
    if fx is None:
        return None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        # torch and the tools that build on it call the variable of a loop over a graph so.
        for node in map(frame.f_locals.get, ("node", "n")):
            if isinstance(node, fx.Node) and node.op == "call_function":
                paths = [path for path, _class in (node.meta.get("nn_module_stack") or {}).values()]
                return getattr(node.target, "__name__", ""), "".join(paths[-1:])
    return None


def main() -> None:
    """Answer requests until the pipe closes."""
    # Move the pipes to other descriptors, so that what the tools print can't corrupt the replies.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Python has put this file's folder on the path, where our modules could hide the tools' own.
    our_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != our_folder]
    function: Any = _call_in_file
    while requests.peek(1):
        try:
            result = function(*pickle.load(requests))
        except Exception as error:
            # Where the tools' own output ends, and the traceback starts.
            printed = os.fstat(2).st_size
            traceback.print_exc()
            send(replies, ((printed, *_describe_error(error)), None))
            continue
        if callable(result):
            function = result
            result = None
        send(replies, (None, result))


if __name__ == "__main__":
    main()
