"""The segments that torch.compile, DataParallel and their like add to names, at any depth."""

from collections.abc import Collection, Iterable

_WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"}
)


def bare(name: str) -> str:
    """`encoder._orig_mod.fc.weight` as `encoder.fc.weight`."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def model_names(names: Collection[str], own: Collection[str], modules: Iterable[str]) -> dict[str, str]:
    """Each of a checkpoint's `names`, with the wrappers that the model has and without the others.

    `own` are the keys of the model's state dict, and `modules` the names of its modules.
    """
    by_bare: dict[str, list[str]] = {}
    for name in own:
        by_bare.setdefault(bare(name), []).append(name)
    # A wrapper comes before the module inside it, so the innermost wins.
    owners = {bare(module): module for module in modules}

    def fitted(name: str) -> str:
        if name in own:
            return name
        if fitting := by_bare.get(bare(name)):
            return fitting[0] if len(fitting) == 1 else name
        # The model has no such tensor, but the loading hook of the module that it belongs to may know it.
        parts = bare(name).split(".")
        depth = next((n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in owners), 0)
        owner = owners.get(".".join(parts[:depth]), "")
        return ".".join([owner, *parts[depth:]]) if owner else name

    taken, found = set(names), {}
    for name in names:
        found[name] = name if (new := fitted(name)) in taken else new
        taken.add(found[name])
    return found
