"""The pattern with which a kind asks for all the other files of a model's folder, and their copies."""

import filecmp
from pathlib import Path

from weightsmith.checkpoints import sniff
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.storage.model_cards import CARD, converted_card

# In `file_patterns`, this stands for every file in the model's folder and its subfolders that is not known to
# be weights, training state, code or private. storage/side_files.py has the rules.
#
# A model may lie in a project's root, in Downloads or among other files. Then little or nothing is taken, so
# a kind also names the files that it can't do without. What another pattern names always comes.
SIDE_FILES = "**"


def holds_weights(file: Path) -> bool:
    """Whether a file is a checkpoint or an exported model, whatever it is called."""
    with file.open("rb") as stream:
        head = stream.read(sniff.HEAD_BYTES)
    return sniff.kind_of(head) in ("safetensors", "zip", "legacy", "gguf", "onnx")


def convert_card(folder: Path, spec: ModelSpec) -> None:
    """Rewrite the copy of the source's card in an artifact's folder, so that it says nothing false of it."""
    card = folder / CARD
    if card.is_file():
        card.write_bytes(_converted(card, spec))


def is_copy(name: str, file: Path, copy: Path, spec: ModelSpec) -> bool:
    """Whether an artifact's side file is the source's. Its card may have been through `convert_card`."""
    if not copy.is_file():
        return False
    if filecmp.cmp(file, copy, shallow=False):
        return True
    return name == CARD and copy.read_bytes() == _converted(file, spec)


def _converted(card: Path, spec: ModelSpec) -> bytes:
    return converted_card(card.read_bytes(), isinstance(spec.source, Source) and bool(spec.source.lora))
