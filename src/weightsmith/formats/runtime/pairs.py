"""For runtimes whose model is two files: a graph, and its weights in a .bin of the same name."""

from pathlib import Path


def graph_file(path: Path, graph: str, suffix: str) -> Path:
    """NAME/model.SUFFIX, or NAME/GRAPH.SUFFIX for one of several graphs."""
    return path.with_name(graph + suffix) if graph else path / f"model{suffix}"


def graph_files(path: Path, suffix: str, mark: bytes) -> list[Path]:
    """The file itself, or those in the folder, that have the mark near their start."""

    def is_marked(file: Path) -> bool:
        with open(file, "rb") as opened:
            return mark in opened.read(256)

    files = sorted(path.glob(f"*{suffix}")) if path.is_dir() else [path]
    return [file for file in files if file.is_file() and is_marked(file)]


def label(file: Path, files: list[Path]) -> str:
    """What comes before the names of one graph's properties and tensors."""
    return f"{file.stem} " if len(files) > 1 else ""
