"""weightsmith init [CHECKPOINT]"""

import argparse
from pathlib import Path

from weightsmith.checkpoints.adapters import is_adapter_folder
from weightsmith.checkpoints.folders import ADAPTER_WEIGHTS
from weightsmith.cli.recognizing import adapter_recipe, kind_recipe
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.adapters import AdapterLayout
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.pins import checkpoint_digests
from weightsmith.recipes.catalog import recipe_files
from weightsmith.recipes.fitting import fit_adapter_recipe, fit_recipe, recipe_name
from weightsmith.recipes.scaffold import make_project
from weightsmith.schema.source import is_url
from weightsmith.storage.ownership import Owned
from weightsmith.storage.paths import portable_path
from weightsmith.storage.pins import pin_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", nargs="?", help="a file, a folder of shards or a URL"
    )


def run(arguments: argparse.Namespace) -> int:
    root = Path.cwd()
    # Read the checkpoint first, so that a bad one leaves the folder as it was.
    recipe = _recipe(root, arguments.checkpoint) if arguments.checkpoint else None
    for name in make_project(root):
        print(f"wrote {name}")
    if recipe and not (root / recipe[0]).exists():
        Owned(root / "recipes").write(Path(recipe[0]).name, recipe[1].encode())
        print(f"wrote {recipe[0]}")
    print(
        "Next: doit"
        if recipe_files(root)
        else "Next: weightsmith init CHECKPOINT, or write a recipe in recipes/"
    )
    return 0


def _recipe(root: Path, given: str) -> tuple[str, str]:
    """A recipe's file and text."""
    path, local, pin = given, Path(given), None
    if is_url(given):
        local = Downloads(root, "download").locate(given, None, Activity())
        if any((local / name).is_file() for name in ADAPTER_WEIGHTS):
            local = Downloads(root, "download").locate(given, None, Activity(), AdapterLayout())
        pin = pin_of(checkpoint_digests(local)) if local.is_file() else None
    elif local.is_absolute():
        path = portable_path(local, root)
    else:
        path = local.as_posix()
    files = recipe_files(root)
    name = recipe_name(path, ())
    if is_adapter_folder(local):
        text = adapter_recipe(name, path, local, root) or fit_adapter_recipe(name, path, local, root)
    else:
        text = kind_recipe(name, path, local, pin, root) or fit_recipe(name, path, local, pin)
    if name in files and (root / files[name]).read_bytes() == text.encode():
        return files[name], text
    free = recipe_name(path, files)
    return f"recipes/{free}.yaml", text.replace(f"# doit {name}\n", f"# doit {free}\n", 1)
