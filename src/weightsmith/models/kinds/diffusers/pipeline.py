"""Running a pipeline from end to end: a prompt and a seed, a few denoising steps, and the decoder."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image

from weightsmith.models.inputs import Tensors
from weightsmith.models.interception import RecordedCall, intercepting, recorder
from weightsmith.models.kinds.base import Batches, Shapes
from weightsmith.models.kinds.pictures import CLEAR_PICTURES, picture
from weightsmith.models.value_flow import CallWatcher, TorchCall

PROMPTS = (
    "a photograph of a red fox asleep in the snow, soft morning light",
    "an oil painting of a harbour at night, with lanterns and fishing boats",
    "portrait of an old woman laughing, black and white",
    "a bowl of ramen on a wooden table, seen from above",
    "a pencil sketch of a cathedral",
    "neon city street in the rain, very detailed",
    "a white cube on a plain white background",
    "a child's drawing of a rocket and three planets",
)
# How many prompts a whole run takes, unless `check.samples` asks for more of the recipe's own.
FEW_PROMPTS = 2
# PNDM takes no fewer.
_STEPS = 4
# The longest side of the latents, which gives Stable Diffusion's pictures 256 pixels.
_LATENT_SIDE = 32
# Guidance multiplies every rounding error. Above 1 it still runs the branch without the prompt.
_MOST_GUIDANCE = 2.0
# Video models take 4n + 1 or 8n + 1 frames.
_FRAMES = 9


class PipelineModule(torch.nn.Module):
    """A module whose children are a pipeline's models. `pipeline` is the library's own object."""

    def __init__(self, pipeline: Any, names: Sequence[str]) -> None:
        super().__init__()
        pipeline.set_progress_bar_config(disable=True)
        self.pipeline = pipeline
        for name in names:
            self.add_module(name, getattr(pipeline, name))


class Runs(Batches):
    """The samples of a whole run. Its one input is the number of the prompt, which is also its seed's."""

    most = FEW_PROMPTS
    error_growth = 3.0

    def __init__(self, prompts: Sequence[str], are_built_in: bool) -> None:
        self.count = FEW_PROMPTS if are_built_in else len(prompts)
        self.is_synthetic = are_built_in

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        return {"prompt": torch.tensor(list(rows))}


def run(module: Any, prompt: str, seed: int, number: int, arguments: Mapping[str, Any]) -> Tensors:
    """The pipeline's result. With an autoencoder: also what that takes and gives, and encodes of it again.

    The result is clipped to a picture's range, and making a picture from text never calls the encoder.
    """
    pipeline, vae = module.pipeline, getattr(module, "vae", None)
    decodings: list[RecordedCall] = []
    with ExitStack() as stack:
        stack.enter_context(_DrawingInFloat32())
        if vae is not None:
            stack.enter_context(intercepting(vae, "decode", recorder(decodings)))
        result = pipeline(**_call_arguments(pipeline, prompt, seed, number) | dict(arguments))[0]
    outputs = {"result": result if isinstance(result, torch.Tensor) else torch.from_numpy(np.asarray(result))}
    if vae is not None and decodings:
        args, kwargs, decoded = decodings[-1]
        outputs["latents"] = next(iter((*args, *kwargs.values())))
        outputs["decoded"] = decoded[0]
        encoded = vae.encode(decoded[0].clamp(-1, 1).to(vae.dtype))[0]
        outputs["encoded"] = encoded if isinstance(encoded, torch.Tensor) else encoded.mode()
    return outputs


def _call_arguments(pipeline: Any, prompt: str, seed: int, number: int) -> dict[str, Any]:
    """Those of diffusers' customary arguments that this pipeline takes, for a short run."""
    side = _picture_side(pipeline)
    image = Image.fromarray(picture(CLEAR_PICTURES[number % len(CLEAR_PICTURES)])).resize((side, side))
    mask = Image.new("L", image.size)
    mask.paste(255, (0, 0, side // 2, side))
    offered = {
        "prompt": prompt,
        "class_labels": [number],
        "image": image,
        "control_image": image,
        "mask_image": mask,
        "height": side,
        "width": side,
        "use_resolution_binning": False,
        "num_frames": _FRAMES,
        "num_inference_steps": _STEPS,
        "generator": torch.Generator().manual_seed(seed),
        "output_type": "pt",
        "return_dict": False,
    }
    taken = inspect.signature(pipeline.__call__).parameters
    if "guidance_scale" in taken and isinstance(usual := taken["guidance_scale"].default, int | float):
        offered["guidance_scale"] = min(usual, _MOST_GUIDANCE)
    return {name: value for name, value in offered.items() if name in taken}


def _picture_side(pipeline: Any) -> int:
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    latent_side = getattr(getattr(denoiser, "config", None), "sample_size", None)
    if not isinstance(latent_side, int):
        latent_side = _LATENT_SIDE
    return min(latent_side, _LATENT_SIDE) * int(getattr(pipeline, "vae_scale_factor", 8))


class _DrawingInFloat32(CallWatcher):
    """From one seed, torch may draw other noise in 16 bits than in 32. Here it is the same, but rounded."""

    def handle(self, call: TorchCall) -> Any:
        dtype = call.kwargs.get("dtype")
        if call.name != "randn" or dtype not in (torch.float16, torch.bfloat16):
            return call.run()
        return call.function(*call.args, **call.kwargs | {"dtype": torch.float32}).to(dtype)
