"""Seeing what a script reads, saves, exports and draws, by wrapping the public functions that do it."""

import copy
import functools
import importlib.util
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from weightsmith.models.value_flow import CallWatcher, TorchCall
from weightsmith.record.events import DRAW_HEAD, Export, Pickled, Run, Save, Site
from weightsmith.record.snapshots import is_module, snapshot
from weightsmith.record.watcher import Watcher

_MOST_DRAWS = 10_000
_TORCH_DRAWS = {"rand", "randn", "randint", "normal", "rand_like", "randn_like", "randint_like"}
_TORCH_DRAWS |= {"normal_", "uniform_", "random_"}
_NUMPY_DRAWS = (
    "rand",
    "randn",
    "randint",
    "integers",
    "random",
    "random_sample",
    "normal",
    "standard_normal",
    "uniform",
)

# Gets a function that makes the call, and the call's arguments by name.
Handler = Callable[[Callable[[], Any], dict[str, Any]], Any]


class LibraryCalls:
    """Adds files, saves, exports and random numbers to a watcher's recording."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._recording = watcher.recording
        self._is_on = False
        self._is_exporting = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        handlers: list[tuple[Any, str, Handler]] = [
            (torch, "load", self._load),
            (torch, "save", functools.partial(self._save, "torch")),
            (torch, "compile", _compile),
            (torch.onnx, "export", self._onnx),
            (torch.onnx.ONNXProgram, "save", functools.partial(self._save_product, "onnx")),
            (torch.export, "export", self._program),
            (torch.export, "save", functools.partial(self._save_product, "pt2")),
            (torch.jit, "trace", self._trace),
            (torch.jit, "trace_module", self._trace_module),
            (torch.jit, "freeze", self._freeze),
            (torch.jit, "optimize_for_inference", self._freeze),
        ]
        for module_class in (torch.jit.ScriptModule, *torch.jit.ScriptModule.__subclasses__()):
            if "save" in vars(module_class):
                handlers.append((module_class, "save", functools.partial(self._save_product, "torchscript")))
        with ExitStack() as stack:

            def put(owner: Any, name: str, value: Any) -> None:
                stack.enter_context(mock.patch.object(owner, name, value, create=True))

            if importlib.util.find_spec("safetensors"):
                import safetensors.torch

                handlers.append(
                    (safetensors.torch, "save_file", functools.partial(self._save, "safetensors"))
                )
                for module in (safetensors, safetensors.torch):
                    put(module, "safe_open", self._opening(module.safe_open))
            for owner, name, handler in handlers:
                put(owner, name, self._wrapped(getattr(owner, name), handler))
            put(torch.jit, "script", self._scripting(torch.jit.script))
            for name in _NUMPY_DRAWS:
                if hasattr(np.random, name):
                    put(np.random, name, self._drawing(getattr(np.random, name)))
            put(np.random, "default_rng", self._generators(np.random.default_rng))
            stack.enter_context(_TorchFunctions(self))
            # A hook can't be removed, and must not keep the script's objects alive for good.
            audit = weakref.WeakMethod(self._audit)
            sys.addaudithook(lambda event, args: (hook := audit()) and hook(event, args))
            self._is_on = True
            stack.callback(setattr, self, "_is_on", False)
            yield

    def note_draw(self, values: Any) -> None:
        draws = self._recording.draws
        if (
            not self._watcher.depth
            and len(draws) < _MOST_DRAWS
            and isinstance(values, np.ndarray | torch.Tensor)
        ):
            with self._watcher.guarded():
                if not getattr(values, "is_meta", False):
                    flat = values.reshape(-1)
                    draws.append((len(flat), flat[:DRAW_HEAD].tolist()))

    def _wrapped(self, function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(function, *args, **kwargs)
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError:
                arguments = None
            if arguments is None or self._is_exporting or not self._is_on:
                return call()
            return handler(call, arguments)

        return wrapper

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._is_on:
            return
        if event == "open" and isinstance(args[0], str | os.PathLike) and (file := _file_of(args[0])):
            if args[2] & (os.O_WRONLY | os.O_RDWR):
                self._recording.written_files[file] = self._recording.now()
            elif file.suffix not in (".py", ".pyc"):
                self._recording.read_files.setdefault(file, []).append(self._recording.now())
        elif event == "os.rename" and (new := _file_of(args[1])):
            # A careful script writes under another name first.
            old = _file_of(args[0])
            self._recording.written_files[new] = self._recording.now()
            writes: list[Save | Export] = [*self._recording.saves, *self._recording.exports]
            for write in writes:
                if write.file == old:
                    write.file = new

    def _note_load(self, source: Any) -> None:
        if file := _file_of(source):
            self._recording.checkpoints.setdefault(file, []).append(self._recording.now())

    def _load(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        with self._watcher.watching(False):
            result = call()
            self._note_load(arguments["f"])
            if file := _file_of(arguments["f"]):
                with self._watcher.guarded():
                    self._note_unpickled(file, result)
        return result

    def _note_unpickled(self, file: Path, content: Any) -> None:
        entries = content.items() if isinstance(content, dict) else [(None, content)]
        for key, value in entries:
            if is_module(value):
                self._recording.pickled.append(Pickled(file, key, self._recording.now(), snapshot(value)))

    def _opening(self, safe_open: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(filename: Any, *args: Any, **kwargs: Any) -> Any:
            self._note_load(filename)
            return safe_open(filename, *args, **kwargs)

        return wrapper

    def _save(self, format_name: str, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        with self._watcher.watching(False):
            result = call()
            file = self._note_written(list(arguments.values())[1])
            self._recording.saves.append(Save(format_name, file, self._recording.now(), _site()))
        return result

    def _note_written(self, destination: Any) -> Path | None:
        file = _file_of(destination)
        if file:
            self._recording.written_files[file] = self._recording.now()
        return file

    def _save_product(self, format_name: str, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        """A product that torch has since converted, as for mobile, is taken for the latest of its format."""
        product, destination, *_ = arguments.values()
        with self._exporting():
            result = call()
        exports = [each for each in self._recording.exports if each.format == format_name]
        export = self._recording.export_of(product) or next(reversed(exports), None)
        file = self._note_written(destination)
        for each in exports:
            # One traced module may have several methods.
            if export and file and each.products is export.products:
                each.file, each.written_at = file, self._recording.now()
        return result

    @contextmanager
    def _exporting(self) -> Iterator[None]:
        with (
            self._watcher.watching(False),
            mock.patch.object(self, "_is_exporting", True),
            _compiler_as_usual(),
        ):
            yield

    def _export(
        self,
        format_name: str,
        call: Callable[[], Any],
        target: Any,
        inputs: dict[str, tuple[Any, dict[str, Any] | None]],
        options: dict[str, Any],
    ) -> Any:
        """Make the call, and note an export of each method that `inputs` has the arguments for."""
        earlier = self._recording.export_of(target)
        if earlier and earlier.run:
            earlier.is_intermediate = True
            target = earlier.run.module
            if isinstance(earlier.products[0], torch.export.ExportedProgram):
                inputs = {earlier.run.method: (earlier.run.args, earlier.run.kwargs)}
                options = earlier.options | {name: value for name, value in options.items() if value}
        if inspect.ismethod(target) and is_module(target.__self__):
            inputs = {target.__name__: inputs[""]}
            target = target.__self__
        # The exporter fills in names for a list of axes.
        options = options | {"dynamic_axes": copy.deepcopy(options.get("dynamic_axes"))}
        if self._watcher.depth:
            # The model's own code does this, and will do it again for the recipe.
            with self._exporting():
                return call()
        with self._exporting(), ExitStack() as stack:
            runs: list[Run | None] = [None]
            if is_module(target):
                time, state = self._recording.now(), stack.enter_context(self._watcher.using(target))
                runs = []
                for method, (args, kwargs) in inputs.items():
                    args, kwargs = self._watcher.copied(
                        (args if isinstance(args, tuple) else (args,), kwargs or {})
                    )
                    name = "" if method == "forward" else method
                    runs.append(Run(target, name, args, kwargs, time, _site(), state))
            result = call()
            file = self._note_written(options.get("f"))
            products = [] if result is None else [result]
            for run in runs:
                export = Export(format_name, run, _site(), options, products, file, self._recording.now())
                self._recording.exports.append(export)
        return result

    def _onnx(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        args = arguments.get("args", ())
        if not isinstance(args, tuple):
            args = (args,)
        kwargs = arguments.get("kwargs")
        if not kwargs and args and isinstance(args[-1], dict):
            *positional, kwargs = args
            args = tuple(positional)
        return self._export("onnx", call, arguments["model"], {"": (args, kwargs)}, arguments)

    def _program(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        inputs = {"": (arguments["args"], arguments.get("kwargs"))}
        return self._export("pt2", call, arguments["mod"], inputs, arguments)

    def _trace(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        inputs = {
            "": (_traced_arguments(arguments.get("example_inputs")), arguments.get("example_kwarg_inputs"))
        }
        return self._export("torchscript", call, arguments["func"], inputs, {})

    def _trace_module(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        inputs: dict[str, Any] = {}
        for method, given in arguments["inputs"].items():
            is_by_keyword = arguments.get("example_inputs_is_kwarg")
            inputs[method] = ((), given) if is_by_keyword else (_traced_arguments(given), None)
        return self._export("torchscript", call, arguments["mod"], inputs, {"keeps_methods": True})

    def _scripting(self, script: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(script)
        def wrapper(obj: Any, *args: Any, **kwargs: Any) -> Any:
            # torch looks for the names that a class uses in its caller's frame.
            if not is_module(obj) or self._is_exporting or self._recording.export_of(obj):
                return script(obj, *args, **kwargs | {"_frames_up": kwargs.get("_frames_up", 0) + 1})
            call = functools.partial(script, obj, *args, **kwargs)
            return self._export("torchscript", call, obj, {"": ((), None)}, {"method": "script"})

        return wrapper

    def _freeze(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        with self._exporting():
            result = call()
        if export := self._recording.export_of(arguments["mod"]):
            export.products.append(result)
            if export.file is None:
                export.options["freeze"] = True
        return result

    def _drawing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            values = function(*args, **kwargs)
            self.note_draw(values)
            return values

        return wrapper

    def _generators(
        self, default_rng: Callable[..., np.random.Generator]
    ) -> Callable[..., np.random.Generator]:
        base = np.random.Generator
        methods = {name: self._drawing(getattr(base, name)) for name in _NUMPY_DRAWS if hasattr(base, name)}
        watched = type("Generator", (base,), methods)
        return lambda *args, **kwargs: watched(default_rng(*args, **kwargs).bit_generator)


class _TorchFunctions(CallWatcher):
    """Sees torch's random numbers."""

    def __init__(self, calls: LibraryCalls) -> None:
        super().__init__()
        self._calls = calls

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        if call.name in _TORCH_DRAWS:
            self._calls.note_draw(result)
        return result


def _compile(call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """What is compiled runs eagerly, because torch's compiler can't work under a debugger's hook."""
    torch.compiler.set_stance("force_eager")
    return call()


@contextmanager
def _compiler_as_usual() -> Iterator[None]:
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("default"))
        yield


def _traced_arguments(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    if isinstance(given, list | tuple):
        return tuple(given)
    return (given,)


def _site() -> Site | None:
    return Site.of(inspect.currentframe())


def _file_of(value: Any) -> Path | None:
    """The path that a file's name or an open file stands for."""
    if not isinstance(value, str | os.PathLike):
        value = getattr(value, "name", None)
    if isinstance(value, str | os.PathLike):
        return Path(os.path.abspath(os.fsdecode(value)))
    return None
