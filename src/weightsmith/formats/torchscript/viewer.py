"""Our TorchScript files in `inspect` and `diff`. Any other is read as a checkpoint."""

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.runtime.signature_file import SIGNATURE_FILE, read_signature
from weightsmith.formats.viewer import Contents, Viewer, zip_folder


class TorchScriptViewer(Viewer):
    title = "a TorchScript module"

    def recognizes(self, path: Path) -> bool:
        return zip_folder(path, "constants.pkl", f"extra/{SIGNATURE_FILE}") is not None

    def contents(self, path: Path) -> Contents:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        folder = zip_folder(path, "constants.pkl")
        with zipfile.ZipFile(path) as archive:
            properties: dict[str, Any] = {**read_signature(archive.read(f"{folder}extra/{SIGNATURE_FILE}"))}
            members = {each.filename.removeprefix(folder or ""): each for each in archive.infolist()}
            constants = [each.file_size for name, each in members.items() if name.startswith("constants/")]
            if constants:
                properties["constants"] = {"tensors": len(constants), "bytes": sum(constants)}
            try:
                weights = find_weights(open_checkpoint(path), "/")[1]
            except WeightsmithError:
                if any(name.startswith("data/") for name in members):
                    raise
                # It is frozen, or has no weights.
                return Contents(properties)
            structure = hashlib.sha256()
            for name in members:
                if not name.startswith(("data/", ".data/")):
                    structure.update(name.encode() + archive.read(members[name]))
        # A scripted module may hold tensors besides its weights, and then only the same bytes are equal.
        stored = sum(each.file_size for name, each in members.items() if name.startswith("data/"))
        return Contents(properties, weights, structure.hexdigest() if stored == weights.nbytes else None)

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        made = "scripted" if options.get("method") == "script" else "traced"
        return [made, "frozen"] if options.get("freeze") else [made]
