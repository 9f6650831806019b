"""The state dict of a TorchScript archive.

Its pickle has every attribute of every module. Which of them are parameters and buffers is written at the
top of each class in code/, which is read as text.
"""

import re
from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.inert import Inert, Unreadable
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.torch_objects import QUANTIZED
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.checkpoints.tree import holds_tensors, is_tensor, joined
from weightsmith.errors import WeightsmithError

_MODULE_CLASS = re.compile(
    r"^class (\w+)\(Module\):\r?\n(?:  __parameters__ = \[(.*)\]\r?\n)?(?:  __buffers__ = \[(.*)\])?",
    re.MULTILINE,
)
_QUOTED = re.compile(r'"([^"]*)"')


@dataclass(frozen=True)
class _ModuleClass:
    parameters: list[str]
    # Before torch 1.6 they were not listed, and were all the other tensors.
    buffers: list[str] | None


def script_state_dict(root: Any, archive: Archive, folder: str) -> dict[str, Any]:
    classes = _module_classes(archive, f"{folder}code/")
    found: dict[str, Any] = {}
    visited = 0

    def add(module: Inert, prefix: str, depth: int) -> None:
        nonlocal visited
        own, declared = module.attributes, classes[module.kind]
        visited += 1 + len(own) + len(declared.parameters) + len(declared.buffers or ())
        if depth > limits.NESTING:
            raise PastLimit(limits.NESTING, "levels of nesting")
        if visited > limits.CONTAINERS:
            raise PastLimit(limits.CONTAINERS, "pickled objects")
        if not own and holds_tensors(module.state):
            reason = "has its own __getstate__, which hides its tensors' names. Save its state dict instead."
            found[prefix] = Unreadable(QUANTIZED if ".quantized." in module.kind else reason)
        for name in (*declared.parameters, *(own if declared.buffers is None else declared.buffers)):
            if isinstance(name, str) and is_tensor(own.get(name)):
                found[joined(prefix, ".", name)] = own[name]
        for name, value in own.items():
            if isinstance(name, str) and isinstance(value, Inert):
                if value.kind in classes:
                    add(value, joined(prefix, ".", name), depth + 1)
                elif value.kind.startswith("__torch__.torch.classes.quantized."):
                    found[joined(prefix, ".", name)] = Unreadable(QUANTIZED)

    if not isinstance(root, Inert) or root.kind not in classes:
        raise Malformed("its code doesn't define its module's class")
    add(root, "", 0)
    if f"{folder}extra/signature.json" in archive.members:
        # `format: torchscript` empties the tensors that its graph doesn't use.
        found = {name: tensor for name, tensor in found.items() if getattr(tensor, "size", None) != 0}
    if not found and any(name.startswith(f"{folder}constants/") for name in archive.members):
        raise WeightsmithError(
            f"{archive.file.path} is frozen TorchScript: its weights became constants without names. "
            "Save the module without torch.jit.freeze, or save its state dict."
        )
    return found


def _module_classes(archive: Archive, code: str) -> dict[str, _ModuleClass]:
    names = [name for name in archive.members if name.startswith(code) and name.endswith(".py")]
    if sum(archive.members[name].size for name in names) > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of TorchScript code")
    classes = {}
    for name in names:
        package = name.removeprefix(code).removesuffix(".py").replace("/", ".")
        for match in _MODULE_CLASS.finditer(archive.description(name).decode(errors="replace")):
            buffers = None if match[3] is None else _QUOTED.findall(match[3])
            classes[f"{package}.{match[1]}"] = _ModuleClass(_QUOTED.findall(match[2] or ""), buffers)
    return classes
