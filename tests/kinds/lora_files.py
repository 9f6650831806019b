"""LoRA files with random values, spelled as diffusers and kohya's scripts write them."""

import json

import torch
from safetensors.torch import save_file

# The endings of the keys of a layer's two matrices.
PEFT = (".lora_A.weight", ".lora_B.weight")
DOWN_UP = (".lora.down.weight", ".lora.up.weight")
LINEAR_LAYER = (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight")
KOHYA = (".lora_down.weight", ".lora_up.weight")


def layers_of(model, *endings):
    """The shapes of the Linear and Conv2d layers whose names end in one of these ways."""
    return {
        name: layer.weight.shape
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and name.endswith(endings)
    }


def matrices(layers, prefix="", spelling=PEFT, rank=2, dtype=torch.float32):
    """The two matrices of each layer."""
    generator = torch.Generator().manual_seed(len(layers) + rank)
    tensors = {}
    for name, (outputs, inputs, *kernel) in layers.items():
        shapes = (rank, inputs, *kernel), (outputs, rank, *[1] * len(kernel))
        for ending, shape in zip(spelling, shapes, strict=True):
            tensors[prefix + name + ending] = (0.1 * torch.randn(shape, generator=generator)).to(dtype)
    return tensors


def kohya(layers, prefix="lora_unet_", rank=2, alpha=1.0, dtype=torch.float16):
    """The matrices and the alpha of each layer, under names with underscores."""
    layers = {name.replace(".", "_"): shape for name, shape in layers.items()}
    alphas = {f"{prefix}{name}.alpha": torch.tensor(alpha, dtype=dtype) for name in layers}
    return matrices(layers, prefix, KOHYA, rank, dtype) | alphas


def save(file, tensors, **settings):
    """Write the file. `settings` has peft's configuration for each component, for the header."""
    stated = {f"{name}.{key}": value for name, config in settings.items() for key, value in config.items()}
    header = {"lora_adapter_metadata": json.dumps(stated)} if stated else None
    file.parent.mkdir(exist_ok=True)
    save_file(tensors, file, header)
    return file
