"""Hugging Face's shards: an index whose weight_map names the file of each tensor."""

from collections.abc import Callable
from pathlib import Path

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.tree import children, is_tensor
from weightsmith.errors import WeightsmithError, listing


def read_shards(
    index: Path, file_names: dict[str, str], open_shard: Callable[[str], Checkpoint | None]
) -> Checkpoint:
    """Join the shards into one checkpoint, with the tensors in the order of the index's `file_names`.

    `open_shard` returns None for a shard that is missing.
    """
    paths = {name: index.parent / name for name in dict.fromkeys(file_names.values())}
    shards = {}
    for name in paths:
        if shard := open_shard(name):
            shards[name] = shard
    if missing := [name for name in paths if name not in shards]:
        raise WeightsmithError(
            f"{index} names shards that are missing: {listing(missing)}. Download or copy them too."
        )
    contents = {name: children(shard.tree) for name, shard in shards.items()}
    remedy = "The index and the shards are not from the same save: download or copy them again."
    tree = {}
    for name, file_name in file_names.items():
        if name not in contents[file_name]:
            raise WeightsmithError(f"{index} puts {name!r} in {file_name}, which lacks it. {remedy}")
        tree[name] = contents[file_name][name]
    for file_name, content in contents.items():
        unlisted = [repr(name) for name in content if name not in tree and is_tensor(content[name])]
        if unlisted:
            raise WeightsmithError(f"{index} doesn't list {listing(unlisted)} of {file_name}. {remedy}")
    classes = sorted({name for shard in shards.values() for name in shard.classes})
    metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
    return Checkpoint(index, "shards", (index, *paths.values()), tree, tuple(classes), metadata)
