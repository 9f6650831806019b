"""Prints what this Python's libraries make of folders, as JSON. It needs no Weightsmith.

python reading.py side-files|embeddings FOLDER...
"""

import json
import sys
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

TEXTS = ["Ada  moved <|im_end|> from Lisbon to Oslo", "The bridge"]


def tokenizer_answers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return {
        "inputs": dict(tokenizer(TEXTS, padding=tokenizer.pad_token is not None)),
        "special": sorted(set(tokenizer.all_special_ids)),
        "image token": getattr(tokenizer, "image_token", None),
        "chat": tokenizer.chat_template,
    }


def side_files(folder):
    names = {file.name for file in Path(folder).iterdir()}
    answers = {}
    if "config.json" in names:
        config = transformers.AutoConfig.from_pretrained(folder)
        rope = vars(config) if transformers.__version__ < "5" else getattr(config, "rope_parameters", {})
        answers["rope"] = rope.get("rope_theta")
    if "tokenizer_config.json" in names:
        answers |= tokenizer_answers(folder)
    if "processor_config.json" in names:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        pixels = processor.image_processor(Image.new("RGB", (50, 40), "teal"), return_tensors="np")
        answers["pixels"] = [pixels.pixel_values.shape, round(float(np.mean(pixels.pixel_values)), 3)]
    return answers


def embeddings(folder):
    from sentence_transformers import SentenceTransformer

    # Without `export`, it would make a graph of its own if it found none.
    model = SentenceTransformer(folder, backend="onnx", model_kwargs={"export": False})
    return model.encode(TEXTS).tolist()


def read(how, folders):
    """For each folder, its answers or the error as text."""
    results = []
    for folder in folders:
        try:
            results.append({"side-files": side_files, "embeddings": embeddings}[how](str(folder)))
        except Exception as error:
            results.append(repr(error))
    return json.dumps(results)


if __name__ == "__main__":
    print(read(sys.argv[1], sys.argv[2:]))
