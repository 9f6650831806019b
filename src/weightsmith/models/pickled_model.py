"""The whole pickled module that a source's weights come from. Nothing here imports torch."""

from typing import Any, NamedTuple

from weightsmith.checkpoints.find import entry_at
from weightsmith.checkpoints.tree import BRANCHES, Global, Inert, children, is_module, is_tensor
from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.tensor import Tensor
from weightsmith.transforms.source import LoadedSource

_WRAPPERS = ("DataParallel", "DistributedDataParallel")
_PRINTABLE = (str, bytes, int, float, Global)


class Stored(NamedTuple):
    """A value in the checkpoint, and its place as `_checkpoint_` takes it."""

    place: str
    value: Any


def pickled_model(source: LoadedSource) -> Stored | None:
    """The whole module that the weights are from, if they are from one."""
    if source.checkpoint.container == "torchscript":
        return None
    place = source.place.strip("/")
    try:
        node = entry_at(source.checkpoint, place or "/")
    except WeightsmithError:
        return None
    if is_module(node) and node.kind.rpartition(".")[2] in _WRAPPERS:
        node = children(node).get("module")
        place = f"{place}/module".removeprefix("/")
    if not is_module(node):
        return None
    return Stored(place, node)


def unsaved_attributes(module: Inert) -> dict[str, Any]:
    """A module's attributes, with the buffers that a state dict leaves out, and without the others."""
    attributes = dict(module.attributes)
    buffers = attributes.pop("_buffers")
    unsaved = children(attributes.pop("_non_persistent_buffers_set", None)).values()
    attributes |= {name: value for name, value in buffers.items() if name in unsaved}
    return {
        name: value for name, value in attributes.items() if isinstance(name, str) and name != "_parameters"
    }


def attributes_digest(module: Inert) -> str:
    """A digest of the classes and values in a pickled module, without its state dict."""
    words: list[str] = []
    # The nodes are held, since new ones could reuse their ids.
    seen: dict[int, tuple[int, Any]] = {}
    todo: list[Any] = [module]
    while todo:
        node = todo.pop()
        if id(node) in seen:
            words.append(f"as {seen[id(node)][0]}")
            continue
        if isinstance(node, (Tensor, *BRANCHES)) and node != ():
            seen[id(node)] = len(words), node
        if isinstance(node, Tensor):
            words.append(f"{node.dtype}{list(node.shape)} {tensor_digest(node)}")
        elif isinstance(node, Inert):
            words.append(node.kind)
            state = node.state
            if is_module(node):
                state = unsaved_attributes(node)
                # Attributes may hold the parameters again, as a recurrent layer's do.
                parameters = filter(is_tensor, node.attributes["_parameters"].values())
                seen.update((id(each), (len(words), each)) for each in parameters)
            todo += (node.arguments, state, node.elements, node.items)
        elif isinstance(node, dict | list | tuple):
            words.append(f"{len(node)} items")
            todo += [*node, *node.values()] if isinstance(node, dict) else node
        else:
            words.append(repr(node) if isinstance(node, _PRINTABLE) else type(node).__name__)
    return digest_json(words)
