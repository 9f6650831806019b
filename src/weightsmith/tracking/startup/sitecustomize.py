"""Python runs this as it starts, because a worker puts this folder on its children's PYTHONPATH.

Run as a script, it stands for a Python whose options (-I, -E, -S) turn that off. Any Python must parse it.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_weightsmith_hooks"


def _watch():  # type: () -> None
    if sys.version_info[:2] < (3, 9) or "WEIGHTSMITH_JOURNAL" not in os.environ or _PACKAGE in sys.modules:
        return
    import importlib

    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__path__ = [os.path.join(os.path.dirname(_HERE), "hooks")]
    importlib.import_module(_PACKAGE + ".journal").watch_this_process()


def _run_hidden_module():  # type: () -> None
    """The installation may have a sitecustomize of its own."""
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours


def _run(way, target, *arguments):  # type: (str, str, str) -> None
    """Do what `python -m`, `python -c` or `python SCRIPT` does. `way` is empty for the last."""
    import runpy

    sys.argv[:] = [way if way == "-c" else target] + list(arguments)  # noqa: RUF005
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path.insert(0, os.getcwd() if way else os.path.dirname(os.path.realpath(target)))
    if way == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif way == "-c":
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(compile(target, "<string>", "exec"), vars(main))
    else:
        getattr(sys, "audit", lambda *event: None)("cpython.run_file", target)
        runpy.run_path(target, run_name="__main__")


sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != os.path.realpath(_HERE)]
if __name__ == "__main__":
    _self = sys.modules["__main__"]
    _watch()
    _run(*sys.argv[1:])
else:
    _run_hidden_module()
    _watch()
