"""Running a model that takes pictures or sounds together with its text, such as a vision-language model.

The model's processor says how they go in. Where there is none, or it needs a library that is missing, the
model itself says how many tokens a picture takes. A way counts only if the picture reaches the answers.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.audio import read_sound
from weightsmith.models.data import open_image
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import Batches, NoSignatureError, Shapes
from weightsmith.models.kinds.pictures import picture
from weightsmith.models.kinds.sounds import SOUNDS, sound
from weightsmith.models.kinds.transformers.loading import PretrainedLoader
from weightsmith.models.kinds.transformers.media import image_batches
from weightsmith.models.kinds.transformers.preprocessing import TextBatches
from weightsmith.models.merge_signature import CheckOnlyGraph
from weightsmith.models.placement import on_host
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import Input, Output

# All samples get one size, since a processor may cut a picture into any number of tiles or tokens.
_PICTURE_SIZE = (448, 336)
_SECONDS = 2
# Each sample takes hundreds of tokens, so there are few. These are ordinary, dark, saturated and white.
_PICTURES = ("daylight", "night", "toys", "print")
_MOST_SAMPLES = 8
# The tokens of text after the picture, and the most positions before those whose logits are compared.
_TEXT_TOKENS = 16
_EARLIER_POSITIONS = 16
_PROMPT = "What is this?"


@dataclass(frozen=True)
class Medium:
    """What a model may take besides text, in the library's words."""

    # The name of its graph.
    name: str
    # The key in `samples`, and the argument of a processor.
    key: Literal["images", "audio"]
    # As in `image_token` and `get_image_features`.
    word: str
    # As in `vision_config`.
    part: str
    # How the names of the parameters of `forward` that take it end.
    parameters: tuple[str, ...]
    # Its tokens' value in `mm_token_type_ids`.
    token_type: int

    @property
    def call(self) -> str:
        """The `call` of its graph."""
        return f"<text with {self.name}>"


PICTURES = Medium("pictures", "images", "image", "vision", ("pixel_values", "image_patches"), 1)
MEDIA = (PICTURES, Medium("sounds", "audio", "audio", "audio", ("input_features", "input_values"), 3))


def media_beside_text(model: Any) -> list[Medium]:
    """What the model takes together with a text."""
    parameters = _parameters(model.forward)
    if "input_ids" not in parameters or not hasattr(model, "main_input_name"):
        return []
    config = model.config
    if config.is_encoder_decoder and model.main_input_name != "input_ids":
        return []
    # One class may serve checkpoints with and without a tower.
    absent = [name for name in config.sub_configs if getattr(config, name, None) is None]
    return [
        medium
        for medium in MEDIA
        if any(name.endswith(medium.parameters) for name in parameters)
        and not any(name.startswith(medium.part) for name in absent)
    ]


def reads_prompts_both_ways(model: Any) -> bool:
    """Whether its decoder is causal only through a mask that it makes of what the processor gives."""
    if not (media_beside_text(model) and model.can_generate()) or model.config.is_encoder_decoder:
        return False
    # The attention of a tower has no place in the cache, and so no index.
    layers = (layer for layer in model.get_decoder().modules() if hasattr(layer, "layer_idx"))
    flags = [layer.is_causal for layer in layers if hasattr(layer, "is_causal")]
    return bool(flags) and not any(flags)


def run_with_media(model: Any, **inputs: torch.Tensor) -> Tensors:
    """One forward pass. Of a language model's logits, which are large, it gives only some positions'."""
    parameters = _parameters(model.forward)
    options: dict[str, Any] = {"use_cache": False} if "use_cache" in parameters else {}
    if not model.can_generate():
        return float_outputs(model(**inputs, **options))

    length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
    before = max(length - _TEXT_TOKENS, 1)
    earlier = range(0, before, -(-before // _EARLIER_POSITIONS))
    # From the end, since some models put the picture's positions before those of `input_ids`.
    positions = torch.tensor([*earlier, *range(-_TEXT_TOKENS, 0)])
    if "logits_to_keep" in parameters:
        options["logits_to_keep"] = positions
    outputs = float_outputs(model(**inputs, **options))
    logits = outputs.pop("logits")
    if "logits_to_keep" not in options:
        logits = logits[:, positions]
    # A fault in the tower shows far more at the picture's own positions than in the text after it.
    return {"logits": logits[:, -_TEXT_TOKENS:], "earlier_logits": logits[:, :-_TEXT_TOKENS]} | outputs


def float_outputs(result: Mapping[str, Any]) -> Tensors:
    """The tensors at the top of a model's result, without losses and other single numbers."""
    return {
        name: value
        for name, value in result.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim
    }


class MediaPrompts(Batches):
    """Prompts of one picture or sound each, with a text after it. All have the same shapes."""

    most = _MOST_SAMPLES

    def __init__(self, model: Any, medium: Medium, samples: "PromptSamples") -> None:
        """Find a way to make the prompts, or raise NoSignatureError. It doesn't keep the model."""
        self._medium = medium
        self._samples = samples
        self._parameters = _parameters(model.forward)
        self._has_decoder = model.config.is_encoder_decoder
        self._generates = model.can_generate()
        self._placeholders = _placeholders(model.config)
        self.count = samples.count
        self.is_synthetic = samples.is_synthetic

        reason = ""
        for make_way in _ways(model, medium, samples):
            try:
                self._start = lru_cache(maxsize=_MOST_SAMPLES)(make_way())
                self._output_names = self._outputs_if_reached(model)
            except MemoryError:
                raise
            except Exception as error:
                reason = reason or f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
                continue
            if self._output_names:
                return
        raise NoSignatureError(
            f"{type(model).__name__} can't be given {medium.name} ({reason or 'they reach no output'}). "
            "Name a folder or URL with its processor under kind.files, or ask for text alone, as with "
            "`kind.task: text-generation`."
        )

    def graph(self) -> CheckOnlyGraph:
        """The call that takes these prompts."""
        inputs = {}
        for name, tensor in self._prompt(0).items():
            dtype: Any = str(tensor.dtype).removeprefix("torch.")
            inputs[name] = Input(tuple(tensor.shape), dtype, data=FROM_KIND)
        outputs = {name: Output(at=name) for name in self._output_names}
        if self._generates:
            outputs["logits"] = Output(at="logits", class_axis=-1)
        return CheckOnlyGraph(inputs, self._medium.call, {}, outputs)

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        return self._prompt(rows[0])

    def token_logits(self, inputs: Tensors, outputs: Tensors) -> torch.Tensor | None:
        if not self._generates:
            return None
        return outputs["logits"].flatten(0, 1)

    def _outputs_if_reached(self, model: Any) -> list[str]:
        """The outputs' names, or none if the answers are the same for a picture or sound of NaN."""
        inputs = self._prompt(0)
        outputs = {name: on_host(each) for name, each in run_with_media(model, **inputs).items()}
        poisoned = {name: each * torch.nan for name, each in inputs.items() if each.is_floating_point()}
        # A model that refuses NaN has read it too.
        with suppress(RuntimeError, ValueError, IndexError):
            others = run_with_media(model, **inputs | poisoned)
            if all(torch.equal(outputs[name], on_host(others[name])) for name in outputs):
                return []
        # States that are all but zero have no relative error to speak of. What they do shows in the logits.
        least = torch.finfo(torch.float16).tiny
        return [name for name, output in outputs.items() if name == "logits" or (output.abs() > least).any()]

    def _prompt(self, row: int) -> Tensors:
        """The start with its picture or sound, and then the text. `input_ids` is first, as the batch."""
        start = self._start(row)
        text = self._samples.tokens(row, self._placeholders)
        length = start["input_ids"].shape[1]
        inputs = {"input_ids": torch.cat([start["input_ids"], text], dim=1)}
        for name, tensor in start.items():
            if name in inputs or name not in self._parameters:
                continue
            if name.endswith(("_mask", "_type_ids")) and tensor.shape[:2] == (1, length):
                # A mask or a type for each token goes on as it ends.
                tensor = torch.cat([tensor, *[tensor[:, -1:]] * _TEXT_TOKENS], dim=1)
            inputs[name] = tensor.float() if tensor.is_floating_point() else tensor
        if self._has_decoder:
            inputs["decoder_input_ids"] = text
        return inputs


class PromptSamples:
    """The recipe's pictures or sounds or else our own, and the texts that follow them."""

    def __init__(
        self, loader: PretrainedLoader, texts: TextBatches, has_own_texts: bool, files: list[str], root: Path
    ) -> None:
        self.loader = loader
        self.files = files
        self.root = root
        self._texts = texts
        self.count = texts.count if has_own_texts else len(files) or len(_PICTURES)
        self.is_synthetic = not (files or has_own_texts)

    def picture(self, row: int) -> Any:
        """An image of Pillow's."""
        from PIL import Image

        if self.files:
            image = open_image(self.files[row], self.root)
        else:
            image = Image.fromarray(picture(_PICTURES[row % len(_PICTURES)]))
        return image.convert("RGB").resize(_PICTURE_SIZE, Image.Resampling.BILINEAR)

    def sound(self, row: int, rate: int) -> Any:
        """A waveform from -1 to 1."""
        if self.files:
            wave = read_sound(self.files[row], self.root, rate, length=rate * _SECONDS)[0]
        else:
            audible = [name for name in SOUNDS if name != "silence"]
            wave = sound(audible[row % len(audible)], rate).astype(np.float32) / 32768
        return np.resize(wave, rate * _SECONDS)

    def tokens(self, row: int, avoided: Sequence[int]) -> torch.Tensor:
        """A batch of one text, cut or repeated to its length, with none of the `avoided` tokens."""
        text = self._texts.make([row % self._texts.count], {"input_ids": (1, 2 * _TEXT_TOKENS)})
        tokens = text["input_ids"][text["attention_mask"].bool()].tolist()
        tokens = [token for token in tokens if token not in avoided] or [0]
        return torch.tensor([(tokens * _TEXT_TOKENS)[:_TEXT_TOKENS]])


# From a sample's row to the inputs for a prompt that starts with it.
_Start = Callable[[int], Tensors]


def _ways(model: Any, medium: Medium, samples: PromptSamples) -> Iterator[Callable[[], _Start]]:
    """The ways to start a prompt, from the most faithful to the least. Making one or using it may fail."""
    processor = None
    # It may need torchvision for videos, or another library.
    with suppress(WeightsmithError):
        processor = samples.loader.processor
    if processor is not None:
        # Most want the text to say where the picture is, and some put it there themselves.
        for mark in dict.fromkeys([str(getattr(processor, f"{medium.word}_token", None) or ""), ""]):
            yield partial(_by_processor, processor, medium, samples, mark)
    if medium is not PICTURES:
        yield lambda: _by_model(model, medium, samples, _extracted_sounds(model, samples))
        return
    yield lambda: _by_model(model, medium, samples, _processed_pictures(model, samples))
    # Some take patches or tiles, which only an image processor of their own makes.
    default = samples.loader.default_image_processor
    yield lambda: _by_model(model, medium, samples, _through(default(), samples))


def _by_processor(processor: Any, medium: Medium, samples: PromptSamples, mark: str) -> _Start:
    _without_tiles(getattr(processor, "image_processor", None))

    def start(row: int) -> Tensors:
        if medium is PICTURES:
            given = {"images": [samples.picture(row)]}
        else:
            rate = samples.loader.feature_extractor.sampling_rate
            given = {"audio": [samples.sound(row, rate)], "sampling_rate": rate}
        return _tensors(processor(text=[mark + _PROMPT], **given, return_tensors="pt"))

    return start


def _extracted_sounds(model: Any, samples: PromptSamples) -> Callable[[int], Tensors]:
    """What the feature extractor gives for a sample. The model takes its mask under another name."""
    extractor = samples.loader.feature_extractor
    rate = extractor.sampling_rate
    masks = [name for name in _parameters(model.forward) if "feature" in name and name.endswith("_mask")]

    def extract(row: int) -> Tensors:
        waves = [samples.sound(row, rate)]
        inputs = _tensors(
            extractor(waves, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
        )
        if "attention_mask" in inputs:
            inputs |= dict.fromkeys(masks, inputs.pop("attention_mask"))
        return inputs

    return extract


def _processed_pictures(model: Any, samples: PromptSamples) -> Callable[[int], Tensors]:
    """All that the image processor gives for a sample. Without one, its pixels at the configured size."""
    with suppress(WeightsmithError):
        if (processor := samples.loader.image_processor) is not None:
            return _through(processor, samples)
    pictures = image_batches(model, samples.loader, samples.files, samples.root)
    return lambda row: pictures.make([row % pictures.count], pictures.shapes([0]))


def _through(image_processor: Any, samples: PromptSamples) -> Callable[[int], Tensors]:
    _without_tiles(image_processor)
    return lambda row: _tensors(image_processor(images=[samples.picture(row)], return_tensors="pt"))


def _without_tiles(image_processor: Any) -> None:
    """Have it keep a picture whole, if it can. Tiles would only run the same tower a dozen times."""
    for switch in ("do_image_splitting", "crop_to_patches"):
        if getattr(image_processor, switch, False):
            setattr(image_processor, switch, False)


def _by_model(
    model: Any, medium: Medium, samples: PromptSamples, process: Callable[[int], Tensors]
) -> _Start:
    """A placeholder token for each vector that the model makes of a sample, if it has such a token."""
    token = getattr(model.config, f"{medium.word}_token_id", None)
    placeholders = []
    if token is not None:
        placeholders = [token] * _vector_count(model, medium, process(0))
    first, last = samples.tokens(0, _placeholders(model.config))[0, :2].tolist()
    ids = torch.tensor([[first, *placeholders, last]])
    types = torch.tensor([[0, *[medium.token_type] * len(placeholders), 0]])
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": types}
    text["token_type_ids"] = torch.zeros_like(ids)
    return lambda row: process(row) | text


def _vector_count(model: Any, medium: Medium, inputs: Tensors) -> int:
    name = f"get_{medium.word}_features"
    # The head's method may only hand its arguments on, without naming them.
    features = getattr(model.base_model, name, None) or getattr(model, name, None)
    if features is None:
        # An older model makes room for the vectors by itself.
        return 1
    taken = _parameters(features)
    vectors = features(**{name: tensor for name, tensor in inputs.items() if name in taken})
    # It is a tensor, or one for each picture.
    vectors = getattr(vectors, "pooler_output", vectors)
    return sum(each.numel() // each.shape[-1] for each in vectors)


def _placeholders(config: Any) -> list[int]:
    """The tokens that stand for something else than text."""
    tokens = (getattr(config, f"{word}_token_id", None) for word in ("image", "video", "audio"))
    return [token for token in tokens if token is not None]


def _tensors(processed: Mapping[str, Any]) -> Tensors:
    return {name: value for name, value in processed.items() if isinstance(value, torch.Tensor)}


def _parameters(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)
