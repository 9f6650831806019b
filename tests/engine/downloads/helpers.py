import hashlib
import json

import numpy as np
import safetensors.numpy

from weightsmith.checkpoints.open import checkpoint_files
from weightsmith.engine.activity import Activity


def weights(value=1.0, name="w", size=1000):
    return safetensors.numpy.save({name: np.full(size, value, np.float32)})


def sharded(folder="", value=1.0):
    index = {"weight_map": {"a": "one part.safetensors", "b": "two.safetensors"}}
    return {
        f"{folder}model.safetensors.index.json": json.dumps(index).encode(),
        f"{folder}one part.safetensors": weights(value, "a"),
        f"{folder}two.safetensors": weights(value, "b"),
    }


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def contents(path):
    return {file.name: file.read_bytes() for file in checkpoint_files(path)}


class Watching(Activity):
    def __init__(self):
        super().__init__()
        self.seen = []

    def set(self, stage, fraction=None):
        self.stage = stage
        self.seen.append((stage, fraction))

    def set_share(self, share):
        if share:
            self.set(self.stage, share.fraction)
