"""`method: script`. The compiler reads source code, so the graph's flat `forward` is written out for it."""

from typing import Any

import torch

from weightsmith.errors import CheckError
from weightsmith.models.call_source import CallSource
from weightsmith.models.graph import Graph


def script(graph: Graph, call: CallSource, dtype: str | None) -> Any:
    try:
        return _script(graph, call, dtype)
    except (RuntimeError, AttributeError, OSError, torch.jit.frontend.FrontendError) as error:
        # It gives the cause, then the code up to a marked line, and then every caller.
        found, marker, _ = str(error).strip().partition("<--- HERE")
        lines = found.splitlines()
        shown = "\n".join(lines if len(lines) <= 12 else [*lines[:4], "...", *lines[-7:]])
        raise CheckError(f"TorchScript can't compile it; `method: trace` may do.\n{shown}{marker}") from None


def _script(graph: Graph, call: CallSource, dtype: str | None) -> Any:
    owner: Any = graph.module.model.get_submodule(".".join(call.owner))
    if dtype:
        # The weights are cast already, in a copy. This reaches the buffers that no checkpoint holds.
        owner.to(getattr(torch, dtype))
    # Only what is called is compiled: the `forward` beside an `infer` is often for training.
    if not isinstance(owner, torch.jit.ScriptModule):
        owner = _compiled(torch.jit._script.call_prepare_scriptable_func(owner), call.method)  # type: ignore[no-untyped-call]
    path = ["model", *call.owner]
    for name in reversed(path):
        holder = torch.nn.Module()
        holder.add_module(name, owner)
        owner = _compiled(holder.eval())
    owner.define(_forward(graph, call, path, dtype))
    return owner


def _compiled(module: torch.nn.Module, *methods: str) -> Any:
    compiler: Any = torch.jit._recursive

    def stubs(each: torch.nn.Module) -> Any:
        if each is not module or methods == ("forward",):
            return compiler.infer_methods_to_compile(each)
        return [compiler.make_stub_from_method(each, name) for name in methods]

    return compiler.create_script_module(module, stubs, share_types=False)


def _forward(graph: Graph, call: CallSource, path: list[str], dtype: str | None) -> str:
    callee = "self"
    for name in path:
        callee = f"getattr({callee}, {name!r})"
    lines = [f"def forward(self, {', '.join(call.parameters)}):"]
    for name, port in zip(call.parameters, graph.inputs, strict=True):
        if dtype and "float" in port.dtype:
            lines.append(f"{name} = {name}.to(torch.{dtype})")
    # A call of the module itself runs its hooks too.
    lines.append(
        f"result = {callee}{'' if call.method == 'forward' else '.' + call.method}({call.arguments})"
    )
    outputs = [
        f"result{place}.to(torch.{port.dtype})" if dtype and "float" in port.dtype else f"result{place}"
        for place, port in zip(call.outputs, graph.outputs, strict=True)
    ]
    return "\n    ".join([*lines, f"return {', '.join(outputs)}\n"])
