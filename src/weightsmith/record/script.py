"""The script's process: `python -m weightsmith.record.script SCRATCH NAME SCRIPT ARGUMENT...`.

It runs the script as Python would, and leaves what it has recorded in the folder SCRATCH.
"""

import importlib.util
import os
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType

from weightsmith.engine.results import failure_log, failure_message
from weightsmith.errors import WeightsmithError
from weightsmith.models.cpu_only import cpu_only
from weightsmith.record.draft import RESULT_FILE, Recorded
from weightsmith.record.events import Recording
from weightsmith.record.exports import LibraryCalls
from weightsmith.record.old_torch import old_calls
from weightsmith.record.recipes import Recipes
from weightsmith.record.watcher import Watcher
from weightsmith.storage.paths import portable_path
from weightsmith.tracking.hooks.origins import is_user_code, treat_as_user_code


def main() -> None:
    scratch, name, *command = sys.argv[1:]
    root = Path.cwd()
    given_roots = [
        os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each
    ]
    installed = [each for each in sys.path if each not in given_roots]
    script = ModuleType("__main__")
    watcher = Watcher(Recording())
    # This module's own variables must outlive its place in sys.modules.
    _ = sys.modules["__main__"]
    sys.modules["__main__"] = script
    with cpu_only(), old_calls(), LibraryCalls(watcher).watching(), watcher.watching():
        _run(command, script)
    result: Recorded | str
    try:
        if watcher.failure:
            raise watcher.failure
        recipes = Recipes(watcher.recording, vars(script), root, name)
        result = recipes.record(_import_roots(root, installed), Path(scratch))
    except WeightsmithError as error:
        result = str(error)
    except Exception as error:
        print(failure_log(error), end="", file=sys.stderr)
        result = f"the script ran to its end, but record could not follow it: {failure_message(error)}"
    Path(scratch, RESULT_FILE).write_bytes(pickle.dumps(result))


def _run(command: list[str], script: ModuleType) -> None:
    """Run a file, or a module after `-m`. If it fails, the process ends as Python's would."""
    try:
        if command[0] == "-m":
            sys.path.insert(0, os.getcwd())
            treat_as_user_code({command[1].partition(".")[0]})
            sys.argv = [_find_module(command[1], script), *command[2:]]
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
            sys.argv = command
        script.__file__ = os.path.abspath(sys.argv[0])
        exec(
            compile(Path(script.__file__).read_bytes(), script.__file__, "exec", dont_inherit=True),
            vars(script),
        )
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    except Exception as error:
        frames = error.__traceback__
        traceback.print_exception(type(error), error, frames and frames.tb_next)
        sys.exit(1)


def _find_module(name: str, script: ModuleType) -> str:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if not (spec and spec.origin):
        sys.exit(f"No module named {name}")
    script.__spec__ = spec
    script.__package__ = spec.parent
    return spec.origin


def _import_roots(root: Path, installed: list[str]) -> list[str]:
    """The folders on the script's path that it imported its own code from."""
    used = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name not in ("__main__", "__mp_main__") and isinstance(file, str) and is_user_code(file):
            name = getattr(vars(module).get("__spec__"), "name", name)
            depth = name.count(".") + (os.path.basename(file) == "__init__.py")
            used.add(str(Path(os.path.abspath(file)).parents[min(depth, len(Path(file).parents) - 1)]))
    folders = [os.path.abspath(each) for each in sys.path if each not in installed]
    return list(dict.fromkeys(portable_path(Path(each), root) for each in folders if each in used))


if __name__ == "__main__":
    main()
