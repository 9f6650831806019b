"""Scripting a graph, and saving a TorchScript module in bytes that depend on nothing but the module."""

import itertools
import re
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import CheckError
from weightsmith.formats.torchscript.jit_internals import (
    archive_writer,
    compile_methods,
    is_native_module,
    native_module,
    prepared_for_scripting,
    tensor_attributes,
)
from weightsmith.models.graph import CallSource, Graph

# Source paths, the example inputs, and an id that the writer works out anew. A file loads without them.
_LEFT_OUT = re.compile(r".*\.debug_pkl|traced_inputs.*|\.data/serialization_id")
# The name of a class or function, as code writes it and as a pickle does.
_NAME_IN_CODE = re.compile(r"__torch__(?:\.\w+)+")
_NAME_IN_PICKLE = re.compile(rb"c(__torch__[\w.\x80-\xff]*)\n([\w\x80-\xff]+)\n")
# The part of a name that tells the variants of a class apart.
_VARIANT = re.compile(r"\.___torch_mangle_\d+")
_CONSTANT_DECLARATION = re.compile(r"  \w+ : Final\[")
_PICKLES = ("data.pkl", "constants.pkl")


# Scripting.


def script(graph: Graph, call: CallSource, dtype: str | None) -> Any:
    """The graph as a scripted module. Raises CheckError for code that TorchScript can't compile."""
    try:
        return _script(graph, call, dtype)
    except (RuntimeError, AttributeError, OSError, torch.jit.frontend.FrontendError) as error:
        # The compiler gives the cause, then the code up to a marked line, and then every caller.
        up_to_marker, marker, _ = str(error).strip().partition("<--- HERE")
        lines = up_to_marker.splitlines()
        if len(lines) > 12:
            lines = [*lines[:4], "...", *lines[-7:]]
        shown = "\n".join(lines)
        raise CheckError(f"TorchScript can't compile it; `method: trace` may do.\n{shown}{marker}") from None


def _script(graph: Graph, call: CallSource, dtype: str | None) -> Any:
    module: Any = graph.module.model.get_submodule(".".join(call.owner))
    if dtype:
        # The weights are cast already, in a copy. This reaches the buffers that no checkpoint holds.
        module.to(getattr(torch, dtype))
    # Only what is called is compiled: the `forward` beside an `infer` is often for training.
    if not isinstance(module, torch.jit.ScriptModule):
        module = compile_methods(prepared_for_scripting(module), call.method)
    # Empty modules around it give its weights the names that they have in the model.
    path = ["model", *call.owner]
    for name in reversed(path):
        parent = torch.nn.Module()
        parent.add_module(name, module)
        module = compile_methods(parent.eval())
    module.define(_forward_source(graph, call, path, dtype))
    return module


def _forward_source(graph: Graph, call: CallSource, path: list[str], dtype: str | None) -> str:
    """The graph's flat `forward` as source code, which is all that the compiler reads."""
    lines = [f"def forward(self, {', '.join(call.parameters)}):"]
    for name, port in zip(call.parameters, graph.inputs, strict=True):
        if dtype and "float" in port.dtype:
            lines.append(f"{name} = {name}.to(torch.{dtype})")

    callee = "self"
    for name in path:
        callee = f"getattr({callee}, {name!r})"
    # For `forward`, the module itself is called, which runs its hooks too.
    if call.method != "forward":
        callee += f".{call.method}"
    lines.append(f"result = {callee}({call.arguments})")

    outputs = []
    for accessor, port in zip(call.outputs, graph.outputs, strict=True):
        output = f"result{accessor}"
        if dtype and "float" in port.dtype:
            output += f".to(torch.{port.dtype})"
        outputs.append(output)
    lines.append(f"return {', '.join(outputs)}\n")
    return "\n    ".join(lines)


# Leaving out unused weights.


@contextmanager
def without_unused_weights(module: Any) -> Iterator[None]:
    """Empty the weights that `forward` never reads, for the length of the block.

    A graph may be one part of a model, and TorchScript would save the weights of all of it. They can't be
    deleted, because a compiled class can't lose an attribute.
    """
    graph = module.inlined_graph
    native = native_module(module)
    used = {tensor.data_ptr() for tensor in _tensors_read(next(graph.inputs()), native)}
    unused = [
        (owner, name, value)
        for owner, name, value in tensor_attributes(native)
        if used.isdisjoint(tensor.data_ptr() for tensor in _tensors_in(value))
    ]
    try:
        for owner, name, value in unused:
            empty = [] if isinstance(value, list) else value.new_empty(0)
            owner.setattr(name, empty)
        yield
    finally:
        # A submodule that the model's own code compiled is shared with other artifacts.
        for owner, name, value in unused:
            owner.setattr(name, value)


def _tensors_read(graph_value: Any, attribute: Any) -> Iterator[torch.Tensor]:
    """The tensors that the graph reads through one of its values, which stands for `attribute`."""
    for use in graph_value.uses():
        node = use.user
        if node.kind() == "prim::GetAttr" and is_native_module(attribute):
            yield from _tensors_read(node.output(), attribute.getattr(node.s("name")))
        else:
            yield from _tensors_in(attribute)


def _tensors_in(attribute: Any) -> list[torch.Tensor]:
    if is_native_module(attribute):
        return [tensor for _, _, value in tensor_attributes(attribute) for tensor in _tensors_in(value)]
    if isinstance(attribute, list | tuple):
        return [item for item in attribute if isinstance(item, torch.Tensor)]
    if isinstance(attribute, torch.Tensor):
        return [attribute]
    return []


# Saving.


def save(module: Any, path: Path, extra_files: Mapping[str, str]) -> None:
    """Have torch save the module, and copy that archive without what differs from one run to the next."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        # Despite its underscore, this argument is documented.
        module.save(f"{folder}/first", _extra_files=dict(extra_files))
        with zipfile.ZipFile(f"{folder}/first") as original, path.open("wb") as file:
            _copy_archive(original, archive_writer(file))


def _copy_archive(original: zipfile.ZipFile, writer: Any) -> None:
    code_and_pickles = {}
    for member in original.namelist():
        # Each member is in the archive's top folder.
        name = member.partition("/")[2]
        if _LEFT_OUT.fullmatch(name):
            continue
        data = original.read(member)
        if name.startswith("code/") or name in _PICKLES:
            code_and_pickles[name] = data
        else:
            writer.write_record(name, data, len(data))
    for name, data in _with_stable_names(code_and_pickles).items():
        writer.write_record(name, data, len(data))
    writer.write_end_of_file()


def _with_stable_names(members: Mapping[str, bytes]) -> dict[str, bytes]:
    """The code and the pickles, with the variants of each class numbered in the order of their use.

    torch numbers them as the process meets them, so its names depend on what it has compiled before.
    """
    definitions = _definitions(members)
    new_names: dict[str, str] = {}
    variant_counts: Counter[str] = Counter()
    # The definitions that have been named, in order.
    queue: list[str] = []

    def stable_name(name: str) -> str:
        if name in definitions and name not in new_names:
            plain = _VARIANT.sub("", name)
            new_names[name] = _variant_name(plain, variant_counts[plain])
            variant_counts[plain] += 1
            queue.append(name)
        return new_names.get(name, name)

    def rename_in_pickle(match: re.Match[bytes]) -> bytes:
        package, _, class_name = stable_name(b".".join(match.groups()).decode()).rpartition(".")
        return f"c{package}\n{class_name}\n".encode()

    pickles = {name: _NAME_IN_PICKLE.sub(rename_in_pickle, members[name]) for name in _PICKLES}
    code: defaultdict[str, str] = defaultdict(str)
    # Renaming one definition may add further ones to the queue.
    while queue:
        name = queue.pop(0)
        text = _NAME_IN_CODE.sub(lambda match: stable_name(match[0]), definitions[name])
        package = new_names[name].rpartition(".")[0]
        code[f"code/{package.replace('.', '/')}.py"] += _with_sorted_constants(text)
    return {name: text.encode() for name, text in code.items()} | pickles


def _variant_name(plain: str, number: int) -> str:
    if number == 0:
        return plain
    package, _, class_name = plain.rpartition(".")
    return f"{package}.___torch_mangle_{number}.{class_name}"


def _definitions(members: Mapping[str, bytes]) -> dict[str, str]:
    """The text of each class and function, by its full name."""
    definitions = {}
    for member in members.keys() - _PICKLES:
        package = member.removeprefix("code/").removesuffix(".py").replace("/", ".")
        for text in re.split(r"^(?=class |def )", members[member].decode(), flags=re.MULTILINE)[1:]:
            name = re.split(r"[ (:]", text, maxsplit=2)[1]
            definitions[f"{package}.{name}"] = text
    return definitions


def _with_sorted_constants(text: str) -> str:
    """Scripting lists a class's constants in the order of a set, which follows the hash seed."""
    lines: list[str] = []
    for are_constants, run in itertools.groupby(text.splitlines(keepends=True), _declares_constant):
        if are_constants:
            lines += sorted(run)
        else:
            lines += run
    return "".join(lines)


def _declares_constant(line: str) -> bool:
    return _CONSTANT_DECLARATION.match(line) is not None
