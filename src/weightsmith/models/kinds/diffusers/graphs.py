"""A UNet pipeline's graphs, with the names that Optimum feeds and reads: their signatures, their samples, and
a pipeline that computes with them.

What a graph takes is read from the calls that the pipeline itself makes.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.models.unets.unet_2d import UNet2DOutput
from transformers.utils.generic import ModelOutput

from weightsmith.models.inputs import Tensors
from weightsmith.models.interception import RecordedCall, intercept, intercepting, recorder
from weightsmith.models.kinds.base import Batches, Shapes
from weightsmith.models.kinds.pictures import PICTURES, picture
from weightsmith.models.outputs import flatten
from weightsmith.schema.dims import SizeRange
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import Dims, GraphSpec, Input, Output

# The `call` of the UNet's graph, which has flat inputs where the model takes a dict of them.
DENOISE = "unet.denoise"
_TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
_BATCH = "batch_size"
Runner = Callable[[Tensors], Tensors]
# Runs the whole pipeline with the prompt of this number.
RunPipeline = Callable[[int], object]


class _Reached(BaseException):
    """Ends a run at the UNet's first call."""


def first_calls(module: Any, run: RunPipeline) -> dict[str, RecordedCall]:
    """The first call of each text encoder, and what the denoiser is first given. That is not computed."""
    calls: dict[str, list[RecordedCall]] = {name: [] for name, _ in module.named_children()}

    def stop(name: str, method: Any, *args: Any, **kwargs: Any) -> None:
        calls[name].append(RecordedCall(args, kwargs, None))
        raise _Reached

    with ExitStack() as stack, suppress(_Reached):
        for name, component in module.named_children():
            interceptor = partial(stop, name) if name in ("unet", "transformer") else recorder(calls[name])
            stack.enter_context(intercepting(component, "forward", interceptor))
        run(0)
    return {name: each[0] for name, each in calls.items() if each}


def signatures(module: Any, calls: Mapping[str, RecordedCall]) -> dict[str, GraphSpec]:
    """The graphs by name. Their examples have the sizes of the whole run, so that fixed ones fit it too."""
    inputs = _unet_inputs(module.unet, calls["unet"].args, calls["unet"].kwargs)
    graphs = {"unet": _unet_graph(module.unet, inputs)}
    for name in _TEXT_ENCODERS:
        if name in calls:
            graphs[name] = _text_graph(name, getattr(module, name), calls[name])
    if hasattr(module, "vae"):
        graphs |= _vae_graphs(module.vae, *inputs["sample"].shape[2:])
    return graphs


def denoiser(module: Any) -> Callable[..., torch.Tensor]:
    """The function that DENOISE stands for."""
    unet = module.unet
    parameters = inspect.signature(unet.forward).parameters

    def denoise(**inputs: torch.Tensor) -> torch.Tensor:
        arguments: dict[str, Any] = {name: tensor for name, tensor in inputs.items() if name in parameters}
        if added := {name: tensor for name, tensor in inputs.items() if name not in parameters}:
            arguments["added_cond_kwargs"] = added
        sample: torch.Tensor = unet(**arguments, return_dict=False)[0]
        return sample

    return denoise


def samples(module: Any, call: str, prompts: Sequence[str], run: RunPipeline, runs: int) -> list[Tensors]:
    """Inputs as the graph with this `call` meets them. Only the UNet's depend on other components."""
    if call in _TEXT_ENCODERS:
        tokenizer = getattr(module.pipeline, call.replace("text_encoder", "tokenizer"))
        # The empty prompt is what guidance steers away from.
        encode = partial(tokenizer, padding="max_length", truncation=True, return_tensors="pt")
        return [dict(encode([text])) for text in (*prompts, "")]
    if call == DENOISE:
        calls: list[RecordedCall] = []
        with intercepting(module.unet, "forward", recorder(calls)):
            for number in range(runs):
                run(number)
        return [_unet_inputs(module.unet, each.args, each.kwargs) for each in calls]
    vae = module.vae
    pictures = [_picture(name, vae.config.in_channels) for name in PICTURES]
    if call == "vae.encode":
        return [{"sample": each} for each in pictures]
    latents = [vae.encode(each).latent_dist.mode() for each in pictures]
    # A denoiser's latents have a deviation of about 1 before they are scaled, and some keep their noise.
    generator = torch.Generator().manual_seed(0)
    for index in range(1, len(latents), 2):
        noise = torch.randn(latents[index].shape, generator=generator) / vae.config.scaling_factor
        latents[index] = latents[index] + noise
    return [{"latent_sample": each} for each in latents]


class SampleBatches(Batches):
    """Samples that are cut or repeated to any size."""

    def __init__(self, items: Sequence[Tensors], are_built_in: bool) -> None:
        self._items = items
        self.count = len(items)
        self.is_synthetic = are_built_in

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        made = {}
        for name, shape in shapes.items():
            if name not in self._items[0]:
                continue
            if not shape:
                made[name] = self._items[rows[0]][name]
                continue
            # A sample of the UNet has a row with the prompt and a row without.
            chosen = (self._items[row][name] for row in rows)
            tensor = torch.stack([each[place % len(each)] for place, each in enumerate(chosen)])
            for axis, size in enumerate(shape):
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
            made[name] = tensor
        return made


def replace_with_graphs(module: Any, runners: Mapping[str, Runner]) -> None:
    """Have the pipeline compute with these graphs, in the way that Optimum's classes do."""
    for name, run in runners.items():
        if name == "unet":
            intercept(module.unet, "forward", partial(_run_unet, module.unet, run))
        elif name == "vae_decoder":
            intercept(module.vae, "decode", partial(_run_decoder, run))
        elif name == "vae_encoder":
            intercept(module.vae, "encode", partial(_run_encoder, run))
        else:
            intercept(
                getattr(module, name), "forward", partial(_run_text_encoder, getattr(module, name), run)
            )


def _tensor_arguments(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the entries of a dict among them in its place."""
    arguments: dict[str, Any] = {}
    for name, value in inspect.signature(model.forward).bind(*args, **kwargs).arguments.items():
        arguments |= value if isinstance(value, dict) else {name: value}
    return arguments


def _unet_inputs(unet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensors:
    arguments = _tensor_arguments(unet, args, kwargs)
    # Some schedulers' steps are whole numbers, and a consumer may change the scheduler.
    arguments["timestep"] = torch.as_tensor(arguments["timestep"]).float().reshape(-1)[0]
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def _unet_graph(unet: Any, example: Tensors) -> GraphSpec:
    batch, _, height, width = example["sample"].shape
    # At any other size the model's code takes another branch, to fit the skip connections.
    step = 2 ** (len(unet.config.down_block_types) - 1)
    dims: Dims = {
        _BATCH: batch,
        "height": SizeRange(height, multiple_of=step),
        "width": SizeRange(width, multiple_of=step),
    }
    inputs = {}
    for name, tensor in example.items():
        shape: tuple[int | str, ...] = (_BATCH, *tensor.shape[1:])[: tensor.dim()]
        if name == "sample":
            shape = (*shape[:2], "height", "width")
        elif name == "encoder_hidden_states":
            shape = (_BATCH, "sequence_length", shape[2])
            dims["sequence_length"] = tensor.shape[1]
        inputs[name] = _input(shape, tensor)
    output = Output((_BATCH, unet.config.out_channels, "height", "width"))
    return GraphSpec(inputs, DENOISE, dims, {"out_sample": output})


def _text_graph(component: str, encoder: Any, call: RecordedCall) -> GraphSpec:
    """A pipeline pads every prompt to one length, so only the batch is dynamic."""
    arguments = _tensor_arguments(encoder, call.args, call.kwargs)
    inputs = {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            inputs[name] = _input((_BATCH, *value.shape[1:]), value)
    if arguments.get("output_hidden_states"):
        inputs["output_hidden_states"] = Input(value=True)
    outputs = {name: Output((_BATCH, *tensor.shape[1:])) for name, tensor in flatten(call.result)}
    return GraphSpec(inputs, component, {_BATCH: 1}, outputs)


def _vae_graphs(vae: Any, height: int, width: int) -> dict[str, GraphSpec]:
    config = vae.config
    factor = 2 ** (len(config.block_out_channels) - 1)
    decoder = GraphSpec(
        {
            "latent_sample": Input(
                (_BATCH, config.latent_channels, "latent_height", "latent_width"), data=FROM_KIND
            )
        },
        "vae.decode",
        {_BATCH: 1, "latent_height": height, "latent_width": width},
        {"sample": Output(at="sample")},
    )
    encoder = GraphSpec(
        {"sample": Input((_BATCH, config.in_channels, "sample_height", "sample_width"), data=FROM_KIND)},
        "vae.encode",
        {_BATCH: 1, "sample_height": height * factor, "sample_width": width * factor},
        {"latent_parameters": Output(at="latent_dist/parameters")},
    )
    return {"vae_decoder": decoder, "vae_encoder": encoder}


def _input(shape: tuple[int | str, ...], example: torch.Tensor) -> Input:
    return Input(shape, "float32" if example.is_floating_point() else "int64", data=FROM_KIND)


def _picture(name: str, channels: int) -> torch.Tensor:
    """A batch of one picture from -1 to 1, with 128 pixels on each side that show all of it."""
    pixels = torch.from_numpy(picture(name).copy()).permute(2, 0, 1)
    rows, columns = (torch.arange(128) * size // 128 for size in pixels.shape[1:])
    return pixels[torch.arange(channels) % 3][:, rows][:, :, columns][None] / 127.5 - 1


def _run_unet(unet: Any, run: Runner, method: Any, *args: Any, **kwargs: Any) -> Any:
    return UNet2DOutput(run(_unet_inputs(unet, args, kwargs))["out_sample"])


def _run_decoder(run: Runner, method: Any, latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return DecoderOutput(run({"latent_sample": latents})["sample"])


def _run_encoder(run: Runner, method: Any, sample: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return AutoencoderKLOutput(DiagonalGaussianDistribution(run({"sample": sample})["latent_parameters"]))


def _run_text_encoder(encoder: Any, run: Runner, method: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = _tensor_arguments(encoder, args, kwargs)
    outputs = run({name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)})
    result: dict[str, Any] = {name: tensor for name, tensor in outputs.items() if "." not in name}
    if states := tuple(tensor for name, tensor in outputs.items() if name.startswith("hidden_states.")):
        result["hidden_states"] = states
    return ModelOutput(**result)  # type: ignore[no-untyped-call]
