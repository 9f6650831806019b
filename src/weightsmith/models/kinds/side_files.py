"""The pattern with which a kind asks for all the other files of a model's folder."""

from pathlib import Path

from weightsmith.checkpoints import sniff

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
