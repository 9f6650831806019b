"""Checkpoints to measure on. They are streamed to disk, so any size can be made in little memory."""

import itertools
import math
from pathlib import Path

import numpy as np

from weightsmith.checkpoints.writers.torch import write_torch
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import CHUNK, ArrayTensor, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights

GPT2_PARAMETERS = 124_000_000
_WIDTH = 768
_BLOCK = {
    "ln_1": (_WIDTH,),
    "attn.c_attn": (3 * _WIDTH, _WIDTH),
    "attn.c_proj": (_WIDTH, _WIDTH),
    "ln_2": (_WIDTH,),
    "mlp.c_fc": (4 * _WIDTH, _WIDTH),
    "mlp.c_proj": (_WIDTH, 4 * _WIDTH),
}


def training_checkpoint(path: Path, parameters: int = GPT2_PARAMETERS, optimizer: bool = True) -> Path:
    """GPT-2's fp32 tensors under `model`, and Adam's state: 1.5 GB, with 500 MB of weights, by default.

    Other sizes scale the vocabulary and the number of blocks.
    """
    scale = parameters / GPT2_PARAMETERS
    shapes = {
        "wte.weight": (math.ceil(50257 * scale), _WIDTH),
        "wpe.weight": (1024, _WIDTH),
    }
    for block, (name, shape) in itertools.product(range(max(round(12 * scale), 1)), _BLOCK.items()):
        shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[:1]}
    seeds = itertools.count()
    tree = {
        "model": Weights({name: normal(shape, next(seeds)) for name, shape in shapes.items()}),
        "epoch": 3,
    }
    if optimizer:
        state = {
            index: {
                "step": ArrayTensor(np.array(1000, np.float32)),
                "exp_avg": normal(shape, next(seeds)),
                "exp_avg_sq": normal(shape, next(seeds)),
            }
            for index, shape in enumerate(shapes.values())
        }
        group = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "params": list(state)}
        tree["optimizer"] = {"state": state, "param_groups": [group]}
    write_torch(path, tree)
    return path


def flat_checkpoint(path: Path, tensors: int, elements: int) -> Path:
    """A bare state dict of equally long fp32 vectors."""
    names = (f"layers.{index}.weight" for index in range(tensors))
    write_torch(path, Weights({name: normal((elements,), seed) for seed, name in enumerate(names)}))
    return path


def normal(shape: tuple[int, ...], seed: int) -> Tensor:
    def pieces():
        generator, size = np.random.default_rng(seed), math.prod(shape)
        for start in range(0, size, CHUNK):
            yield generator.standard_normal(min(CHUNK, size - start), np.float32) * np.float32(0.02)

    return StreamTensor(FLOAT32, shape, pieces)
