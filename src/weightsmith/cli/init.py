"""`weightsmith init`: make a project in this folder, with a recipe for a checkpoint."""

import argparse
from pathlib import Path
from typing import NamedTuple

from weightsmith.checkpoints.adapters import is_adapter_folder
from weightsmith.checkpoints.folders import ADAPTER_WEIGHTS
from weightsmith.cli.progress import progress
from weightsmith.engine.sources.downloads import Downloads, checkpoint_digests
from weightsmith.engine.sources.layouts import AdapterLayout
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import recipe_files
from weightsmith.scaffold.adapter import adapter_recipe
from weightsmith.scaffold.kinds import kind_recipe
from weightsmith.scaffold.model import RECORD_COMMAND
from weightsmith.scaffold.project_files import make_project
from weightsmith.scaffold.recipe import fit_recipe, recipe_name
from weightsmith.schema.source import is_url
from weightsmith.storage.ownership import Owned
from weightsmith.storage.paths import portable_path
from weightsmith.storage.pins import pin_of


class _NewRecipe(NamedTuple):
    # Relative to the project.
    file: str
    text: str


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", nargs="?", help="a file, a folder of shards or a URL"
    )
    parser.add_argument("--member", metavar="NAME", help="the checkpoint inside a tar or zip archive")


def run(arguments: argparse.Namespace) -> int:
    """Write the project's files and the recipe. A file that exists is left as it is."""
    if arguments.member and not arguments.checkpoint:
        raise WeightsmithError("--member needs its archive: weightsmith init ARCHIVE --member NAME")
    root = Path.cwd()
    # Read the checkpoint first, so that a bad one leaves the folder as it was.
    recipe = _new_recipe(root, arguments.checkpoint, arguments.member) if arguments.checkpoint else None
    for name in make_project(root):
        print(f"wrote {name}")
    if recipe and not (root / recipe.file).exists():
        Owned(root / "recipes").write(Path(recipe.file).name, recipe.text.encode())
        print(f"wrote {recipe.file}")
    if recipe_files(root):
        print("Next: doit")
    else:
        print("Next: weightsmith init CHECKPOINT, or write a recipe in recipes/")
    if recipe is None or RECORD_COMMAND in recipe.text:
        print(f"For a recipe with the model and its inputs, from a script that runs it: {RECORD_COMMAND}")
    return 0


def _new_recipe(root: Path, checkpoint: str, member: str | None) -> _NewRecipe:
    """A recipe for a checkpoint's path or URL. It gets a free name, unless the same recipe exists already."""
    # `path` is what the recipe says, and `local` is where the checkpoint can be read.
    pin = None
    if is_url(checkpoint):
        path = checkpoint
        local = _download(root, checkpoint)
        if local.is_file():
            pin = pin_of(checkpoint_digests(local))
    else:
        local = Path(checkpoint)
        path = portable_path(local, root) if local.is_absolute() else local.as_posix()

    existing = recipe_files(root)
    name = recipe_name(path, ())
    if is_adapter_folder(local) and not member:
        text = adapter_recipe(name, path, local, root)
    else:
        text = kind_recipe(name, path, local, pin, root, member) or fit_recipe(
            name, path, local, pin, root, member
        )
    if name in existing and (root / existing[name]).read_bytes() == text.encode():
        return _NewRecipe(existing[name], text)
    free_name = recipe_name(path, existing)
    text = text.replace(f"# doit {name}\n", f"# doit {free_name}\n", 1)
    return _NewRecipe(f"recipes/{free_name}.yaml", text)


def _download(root: Path, url: str) -> Path:
    """Download a checkpoint. If it is an adapter, it is fetched again with all of an adapter's files."""
    with progress("init") as activity:
        local = Downloads(root, "download").locate(url, None, activity)
        if any((local / name).is_file() for name in ADAPTER_WEIGHTS):
            return Downloads(root, "download").locate(url, None, activity, AdapterLayout())
    return local
