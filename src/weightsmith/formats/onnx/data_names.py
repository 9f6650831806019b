"""The name of a large model's data file, and telling transformers.js of that file.

onnxruntime opens the file that the graph names. But Optimum and transformers.js first have to download it.
They ask for GRAPH.onnx_data, and transformers.js only where config.json says so.
"""

import json
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from weightsmith.storage.paths import files_under

# What follows the graph's name: for a file by itself, and in a folder that a library loads.
PLAIN_ENDING = ".data"
FETCHED_ENDING = "_data"
CONFIG = "config.json"
_JS_SETTINGS = "transformers.js_config"
_JS_DATA_FILES = "use_external_data_format"


def fetched_name(graph: str) -> str:
    """The name or path under which the libraries look for this graph's data file."""
    return graph + FETCHED_ENDING


def graph_naming(graph: Path, data_name: str) -> bytes:
    """The bytes of a graph that has one data file, if that file has this name."""
    import onnx

    model = onnx.ModelProto.FromString(graph.read_bytes())
    for tensor in _initializers(model.graph):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = data_name
    content: bytes = model.SerializeToString()
    return content


def config_declaring(config: Path, files: Collection[str]) -> bytes | None:
    """The bytes of a config.json that lists the graphs with a data file, among the `files` of its folder.

    None if it is right as it is, or is no configuration of transformers'.
    """
    graphs = [name for name in files if name.endswith(".onnx")]
    if not graphs:
        return None
    try:
        content = json.loads(config.read_bytes())
    except ValueError:
        return None
    if not isinstance(content, dict) or "model_type" not in content:
        return None
    # Each graph's number of data files, by its name without a folder.
    counts = {PurePosixPath(name).name: 1 for name in sorted(graphs) if fetched_name(name) in files}
    settings = dict(content.get(_JS_SETTINGS) or {})
    if (settings.pop(_JS_DATA_FILES, None) or {}) == counts:
        return None
    if counts:
        settings[_JS_DATA_FILES] = counts
    content[_JS_SETTINGS] = settings
    if not settings:
        del content[_JS_SETTINGS]
    return json.dumps(content, indent=2).encode() + b"\n"


def corrected_config(folder: Path) -> bytes | None:
    """`config_declaring` for a folder's own config.json, if it has one."""
    if not (folder / CONFIG).is_file():
        return None
    return config_declaring(folder / CONFIG, files_under(folder))


def _initializers(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _initializers(attribute.g)
