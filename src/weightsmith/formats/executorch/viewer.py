"""ExecuTorch programs in `inspect` and `diff`. The fields' numbers are those of its program.fbs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightsmith.formats.runtime.flat_tables import Table, has_identifier
from weightsmith.formats.viewer import Contents, Viewer

_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")))
_DTYPES |= {11: "bool", 15: "bfloat16"}
_TENSOR = 5


class ExecutorchViewer(Viewer):
    title = "an ExecuTorch program"

    def recognizes(self, path: Path) -> bool:
        return has_identifier(path, b"ET12")

    def contents(self, path: Path) -> Contents:
        program = Table.root(path)
        methods = {plan.text(0): plan for plan in program.tables(1)}
        main = methods.get("forward") or next(iter(methods.values()))
        values, properties = main.tables(2), dict[str, Any](methods=list(methods))
        for side, field in (("input", 3), ("output", 4)):
            ports = [values[index] for index in main.array(field, "<i4")]
            names = range(len(ports))
            if named := methods.get(f"{side}_names"):
                names = json.loads(named.tables(2)[0].table(1).text(0))
            properties[f"{side}s"] = [_port(name, port) for name, port in zip(names, ports, strict=False)]
        properties["backends"] = sorted({delegate.text(0) for delegate in main.tables(7)})
        properties["operators"] = sorted({operator.text(0) for operator in main.tables(6)})
        return Contents({key: value for key, value in properties.items() if value})

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        return [f"{options['backend']} kernels"]


def _port(name: object, value: Table) -> str:
    if value.number(0, 1) != _TENSOR:
        return f"{name}: no tensor"
    tensor = value.table(1)
    bound = "up to " if tensor.number(8, 1) else ""
    return f"{name}: {_DTYPES.get(tensor.number(0, 1), '?')} {bound}{tensor.array(2, '<i4').tolist()}"
