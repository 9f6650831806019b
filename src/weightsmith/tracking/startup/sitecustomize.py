"""Python runs this as it starts, because a worker puts this folder on its children's PYTHONPATH.

Run as a script, it stands for a Python whose options (-I, -E, -S) turn that off. Any Python must parse it.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_weightsmith_hooks"


def _install_hooks():  # type: () -> None
    """Load the hooks' folder as a package of its own, since this Python may have no Weightsmith."""
    if sys.version_info[:2] < (3, 9) or "WEIGHTSMITH_JOURNAL" not in os.environ or _PACKAGE in sys.modules:
        return
    import importlib

    package = type(sys)(_PACKAGE)
    package.__path__ = [os.path.join(os.path.dirname(_HERE), "hooks")]
    sys.modules[_PACKAGE] = package
    try:
        importlib.import_module(_PACKAGE + ".journal").track_this_process()
    except Exception:
        # Python only prints a sitecustomize's error, and goes on to run the program untracked.
        _report_untracked()
        raise


def _report_untracked():  # type: () -> None
    event = ("untracked", "Python " + sys.version.split()[0], None)
    with open(os.environ["WEIGHTSMITH_JOURNAL"], "a") as journal:
        journal.write(repr(event) + "\n")


def _run_shadowed_sitecustomize():  # type: () -> None
    """Run the installation's own sitecustomize, if it has one."""
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = this_module


def _run(mode, target, *arguments):  # type: (str, str, str) -> None
    """Do what `python -m`, `python -c` or `python SCRIPT` does. `mode` is empty for the last."""
    import runpy

    sys.argv[:] = arguments
    if mode == "-c":
        sys.argv.insert(0, mode)
    else:
        sys.argv.insert(0, target)

    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        first_folder = os.getcwd() if mode else os.path.dirname(os.path.realpath(target))
        sys.path.insert(0, first_folder)

    if mode == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif mode == "-c":
        main = type(sys)("__main__")
        sys.modules["__main__"] = main
        exec(compile(target, "<string>", "exec"), vars(main))
    else:
        if hasattr(sys, "audit"):
            sys.audit("cpython.run_file", target)
        runpy.run_path(target, run_name="__main__")


sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != os.path.realpath(_HERE)]
if __name__ == "__main__":
    # An old Python would clear this module's globals once `_run` takes it out of sys.modules.
    _this_module = sys.modules["__main__"]
    _install_hooks()
    _run(*sys.argv[1:])
else:
    _run_shadowed_sitecustomize()
    _install_hooks()
