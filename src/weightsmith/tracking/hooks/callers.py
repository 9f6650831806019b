"""Tells from the call stack on whose behalf something is read.

Modules are named here as text, since a child Python can't import them. tests/tracking checks the names.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType

from .origins import OURS, PYTHON, USER, origin_of

# Our modules that call what the recipe names, and ecosystems' loaders. What libraries read for them counts.
ACTING_FOR_USER = ("weightsmith.models.targets", "weightsmith.models.kinds")
# Our modules that the user's code calls as it calls any library.
PUBLIC_API = ("weightsmith.api", "weightsmith.cli.main")
# Our modules that stand in for a library's functions, and only hand the call on.
HANDING_ON = ("weightsmith.models.cpu_only",)
# These read to describe the running program, to log in or to tidy up, not to compute a result.
HOUSEKEEPING = {
    *("inspect", "tempfile", "zipimport", "site", "sysconfig", "platform", "ctypes.util"),
    *("importlib.metadata", "importlib_metadata", "pkg_resources", "netrc", "huggingface_hub.utils._auth"),
}
# The start of the names of the functions that `shutil.rmtree` does its work in.
RMTREE_HELPERS = "_rmtree"
IMPORT_SYSTEM = ("importlib", "importlib.util", "importlib._bootstrap", "importlib._bootstrap_external")
# These frameworks consult dozens of variables and optional packages for themselves, so those don't count.
_FRAMEWORKS = {
    *("torch", "torchvision", "torchaudio", "numpy", "scipy", "sklearn", "joblib", "pandas", "matplotlib"),
    *("transformers", "huggingface_hub", "diffusers", "datasets", "accelerate", "peft", "timm", "tqdm"),
    *("lightning", "pytorch_lightning", "ultralytics", "onnx", "onnxruntime", "onnxscript", "PIL", "numba"),
}
_HOOKS_PACKAGE = __name__.rpartition(".")[0]


class Caller:
    """The code that a read counts for, and the libraries that it went through."""

    def __init__(self, frame: FrameType | None, between: list[FrameType]) -> None:
        # The innermost frame of the user's code or of ACTING_FOR_USER. A thread or a program may have none.
        self.frame = frame
        # The frames between that one and the read, the innermost first.
        self.between = between
        self.libraries = {
            module_of(inner).partition(".")[0] for inner in between if origin_of_frame(inner) != PYTHON
        }

    @property
    def is_direct(self) -> bool:
        """Whether the user's code reads by itself, with no more help than the standard library's."""
        return self.frame is not None and not self.libraries and origin_of_frame(self.frame) == USER

    @property
    def is_framework(self) -> bool:
        """Whether the read went through one of the large frameworks."""
        return not self.libraries.isdisjoint(_FRAMEWORKS)


# Takes an event's kind, its path or name, what was seen there at the time, and its caller.
Report = Callable[[str, str, object, "Caller | None"], None]


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, and those further out on its stack."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    """The name of the module whose code the frame runs."""
    return str(frame.f_globals.get("__name__"))


def origin_of_frame(frame: FrameType) -> str:
    """The origin of the frame's file. A program given with `python -c` or on stdin is the user's."""
    if frame.f_code.co_filename in ("<string>", "<stdin>") and module_of(frame) == "__main__":
        return USER
    return origin_of(frame.f_code.co_filename)


def is_evaluated(frame: FrameType) -> bool:
    """Whether it runs text given to `exec` or `eval`, which acts for the code that gave it."""
    return frame.f_code.co_filename.startswith("<") and not frame.f_code.co_filename.startswith("<frozen")


def find_caller(importing: bool = False, in_project: bool = False) -> Caller | None:
    """The caller of the present read, or None if that is Python's, a library's or our own business.

    Call it while `busy`. With `importing`, the import system's own frames are expected on top of the stack.
    What a library reads while it is imported is its own configuration, unless that is a file `in_project`.
    """
    between: list[FrameType] = []
    is_ours = False
    for frame in frames_from(sys._getframe(1)):
        origin = origin_of_frame(frame)
        module = module_of(frame)
        function = frame.f_code.co_name
        if module in HANDING_ON:
            continue
        if origin == USER or (origin == OURS and module.startswith(ACTING_FOR_USER)):
            if is_ours:
                return None
            return Caller(frame, between)
        if origin == OURS:
            is_ours = module not in PUBLIC_API
            if is_ours and sys.modules.keys().isdisjoint(PUBLIC_API):
                # No frame further out can make it the user's.
                return None
        elif is_evaluated(frame) or module.startswith(_HOOKS_PACKAGE):
            continue
        elif module in HOUSEKEEPING or function.startswith(RMTREE_HELPERS):
            return None
        elif between and module != "linecache" and module_of(between[-1]) == "linecache":
            # It reads source code for tracebacks and warnings, unless the user's code calls it by itself.
            return None
        elif function == "<module>" and module != "__main__":
            if not in_project:
                return None
            importing = True
        elif module in IMPORT_SYSTEM and not importing and function != "get_data":
            return None
        between.append(frame)
    if is_ours:
        return None
    return Caller(None, between)
