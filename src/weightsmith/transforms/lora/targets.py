"""Which of the model's parameters an adapter changes, and which way round those are stored.

The files alone often settle that. Where they don't, the model is asked, and without one nothing is guessed.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.lora.adapter import AdaptedLayer, OpenAdapter, TrainedTokens, without_wrappers
from weightsmith.transforms.select import matching
from weightsmith.transforms.source_model import ModelLayout, Piece, Shape, SourceModel

_NAME_THE_MODEL = "Give the recipe its `model`, or `kind: transformers`"
# peft's tasks whose models have no output layer over the vocabulary, and so none that is tied.
_TASKS_WITHOUT_TIES = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")


@dataclass(frozen=True)
class Addition:
    """A low-rank layer, with the parameter that it adds to."""

    parameter: str
    layer: AdaptedLayer
    # Whether the parameter's last two axes are [in, out].
    is_transposed: bool
    # The number of matrices in it, one for each expert. None if it is no stack of matrices.
    stacked: int | None = None
    # Whether `target_parameters` names it, and not `target_modules` its module.
    is_parameter: bool = False


def model_layout(
    base: Weights, adapters: Sequence[OpenAdapter], checkpoint: Checkpoint, model: SourceModel
) -> ModelLayout:
    """The model's layout for PEFT adapters, which is worked out from the files if they are enough."""
    shapes = {name: tensor.shape for name, tensor in base.items()}
    if model.is_configured or not all(_is_settled(base, adapter) for adapter in adapters):
        layout = model.layout(shapes, [adapter.outline for adapter in adapters])
        if layout is not None:
            return layout
    ties = [names for names in base.names_by_tensor().values() if len(names) > 1]
    # safetensors' save_model stores a tied tensor once, and says in the header what its other names are.
    ties += [[kept, name] for name, kept in checkpoint.metadata.items() if kept in base and name not in base]
    may_hide_ties = checkpoint.container in ("safetensors", "shards")
    for adapter in adapters:
        if adapter.config.target_parameters:
            raise adapter.refusal(
                f"its files don't say which parameter each tensor is for. {_NAME_THE_MODEL}."
            )
        is_language_model = (
            adapter.is_for_transformers and adapter.config.task_type not in _TASKS_WITHOUT_TIES
        )
        is_untied = model.config().get("tie_word_embeddings") is False
        if may_hide_ties and is_language_model and not is_untied and (tables := _changed_tables(adapter)):
            raise adapter.refusal(
                f"it changes {tables[0]!r}, and the base's files don't say whether that is tied to another "
                f"tensor. {_NAME_THE_MODEL} with its config.json."
            )
    pieces = {name: [Piece.whole(name, shape)] for name, shape in shapes.items()}
    return ModelLayout(shapes, pieces, transposed=None, ties=ties)


def _is_settled(base: Weights, adapter: OpenAdapter) -> bool:
    """Whether the adapter only adds to tensors of the base whose names and shapes leave no doubt."""
    if adapter.config.target_parameters or _changed_tables(adapter):
        return False
    if not all(name in base and base[name].shape == each.shape for name, each in adapter.saved.items()):
        return False
    for module in adapter.parts:
        name = f"{module}.weight"
        if name not in base:
            return False
        if adapter.spec.transposed is None and _may_be_either_way(name, base[name].shape, base):
            return False
    return True


def _changed_tables(adapter: OpenAdapter) -> list[str]:
    """The adapter's modules that may be embeddings or output layers, and that it changes by themselves."""
    copies = [name for name, each in adapter.saved.items() if len(each.shape) == 2]
    embeddings = [module for module, parts in adapter.parts.items() if "embedding_A" in parts]
    return [*filter(adapter.is_saved_module, copies), *embeddings, *adapter.tokens]


def _may_be_either_way(name: str, shape: Shape, names: Collection[str]) -> bool:
    """Whether the weight could be a Linear's or a Conv1D's. A Conv1D always has a bias."""
    if len(shape) != 2 or shape[0] != shape[1] or name.removesuffix("weight") + "bias" not in names:
        return False
    return not is_of_attention(name, names)


def is_of_attention(name: str, names: Collection[str]) -> bool:
    """Whether this is one of the two weights of torch's MultiheadAttention."""
    module = name.removesuffix("out_proj.weight").removesuffix("in_proj_weight")
    return f"{module}in_proj_weight" in names


class Targets:
    """What one adapter changes, under the names of the model's parameters."""

    def __init__(self, adapter: OpenAdapter, layout: ModelLayout, base: Weights) -> None:
        self.adapter = adapter
        self._layout = layout
        self._base = base
        # An adapter from an older version of the library has the names that the checkpoint has.
        self._by_stored_name = {name: name for name in base}
        for name in layout.pieces:
            if stored := layout.whole_in(base, name):
                self._by_stored_name[stored] = name
        self._prefix = layout.prefix or self._only_fitting_prefix()
        # The model's name for each of the adapter's modules.
        self.modules: dict[str, str] = {}
        self.saved: dict[str, Tensor] = {}
        # The names in `saved` whose modules peft has copied, so that they are no longer tied.
        self.copies: set[str] = set()
        for key, tensor in adapter.saved.items():
            name = self._parameter(key) or key
            self._note_module(key, name)
            self.saved[name] = tensor
            if adapter.is_saved_module(key):
                self.copies.add(name)
        self.tokens: dict[str, TrainedTokens] = {
            self._weight_of(module): tokens for module, tokens in adapter.tokens.items()
        }
        self.additions = [self._addition(module) for module in adapter.parts]

    @property
    def parameters(self) -> set[str]:
        """The names of all that it changes."""
        return {*self.saved, *self.tokens, *(addition.parameter for addition in self.additions)}

    def missing_error(self, name: str) -> WeightsmithError:
        """The error for a tensor that the adapter changes and the base lacks."""
        match = nearest(name, list(self._base)[:2000])
        hint = f" (the nearest is {match!r})" if match else ""
        remedy = "If only the names differ, set source.rename."
        if self._layout.transposed is None:
            remedy = f"If its library renames or ties tensors as it loads them: {_NAME_THE_MODEL}. {remedy}"
        return self.adapter.refusal(
            f"it changes {name!r}, and the base has no such tensor{hint}. Is it for another model? {remedy}"
        )

    def _parameter(self, key: str) -> str | None:
        """The parameter that one of the adapter's names stands for.

        transformers loads a bare model into one with a head, and the other way round, by one prefix.
        """
        spellings = (key, f"{self._prefix}.{key}", key.removeprefix(f"{self._prefix}."))
        for name in spellings:
            if name in self._layout.shapes:
                return name
        for name in spellings:
            if name in self._by_stored_name:
                return self._by_stored_name[name]
        return None

    def _only_fitting_prefix(self) -> str:
        """The prefix by which the adapter's names differ from the model's, if only one fits."""
        names = self._layout.shapes
        wanted = [f"{module}.weight" for module in self.adapter.parts]
        if not wanted or any(name in names for name in wanted):
            return ""
        first, _, rest = wanted[0].partition(".")
        fitting = {
            prefix
            for prefix in {name.partition(".")[0] for name in names}
            if f"{prefix}.{wanted[0]}" in names
        }
        if rest in names:
            fitting.add(first)
        return fitting.pop() if len(fitting) == 1 else ""

    def _note_module(self, key: str, parameter: str) -> None:
        self.modules[key.rpartition(".")[0]] = parameter.rpartition(".")[0]

    def _weight_of(self, module: str) -> str:
        for leaf in ("weight", "in_proj_weight"):
            if name := self._parameter(f"{module}.{leaf}"):
                self._note_module(f"{module}.{leaf}", name)
                return name
        raise self.missing_error(f"{module}.weight")

    def _shape(self, name: str) -> Shape:
        if name in self.saved:
            return self.saved[name].shape
        if name in self._layout.shapes:
            return self._layout.shapes[name]
        return self._base[name].shape

    def _addition(self, wrapper: str) -> Addition:
        module = without_wrappers(wrapper)
        # peft wraps a module once for each targeted parameter, in their order, so the last is the outermost.
        targeted = self._targeted_parameters(module)
        depth = wrapper.count(".base_layer")
        if depth < len(targeted):
            key, name = targeted[-1 - depth]
            self._note_module(key, name)
            shape = self._shape(name)
            stacked = shape[0] if len(shape) == 3 else None
            layer = self.adapter.layer(wrapper, key, stacked or 1)
            is_transposed = bool(stacked) and name in (self._layout.transposed or ())
            matrix = (layer.up.shape[0], layer.down.shape[1])
            if shape[-2:] != (matrix[::-1] if is_transposed else matrix):
                raise self._shape_error(name, matrix)
            return Addition(name, layer, is_transposed, stacked, is_parameter=True)
        name = self._weight_of(wrapper)
        # The projection inside MultiheadAttention has the attention's rank and alpha.
        attention = module.removesuffix(".out_proj")
        layer = self.adapter.layer(wrapper, attention if attention in self.adapter.parts else module)
        return Addition(name, layer, self._is_transposed(name, layer))

    def _targeted_parameters(self, module: str) -> list[tuple[str, str]]:
        """Those of a module's parameters that are in `target_parameters`, each by both its names."""
        if not self.adapter.config.target_parameters:
            return []
        leaves = {target.rpartition(".")[2] for target in self.adapter.config.target_parameters}
        keys = filter(self.adapter.targets_parameter, (f"{module}.{leaf}" for leaf in leaves))
        found = [(key, name) for key in keys if (name := self._parameter(key)) in self._layout.shapes]
        order = list(self._layout.shapes)
        return sorted(((key, str(name)) for key, name in found), key=lambda pair: order.index(pair[1]))

    def _is_transposed(self, name: str, layer: AdaptedLayer) -> bool:
        shape = self._shape(name)
        outputs = layer.up.shape[0]
        inputs = layer.down.shape[1:]
        fits_out_in = (
            shape == (outputs, *inputs) and math.prod(layer.up.shape[2:]) == 1 and not layer.is_embedding
        )
        fits_in_out = len(shape) == 2 and shape == (*inputs, outputs)
        if fits_out_in and fits_in_out:
            return self._is_square_transposed(name)
        if not (fits_out_in or fits_in_out):
            raise self._shape_error(name, (outputs, *inputs))
        return fits_in_out

    def _is_square_transposed(self, name: str) -> bool:
        if self.adapter.spec.transposed is not None:
            return bool(matching([name], self.adapter.spec.transposed))
        if self._layout.transposed is not None:
            return name in self._layout.transposed
        if not _may_be_either_way(name, self._shape(name), self._base):
            return False
        # peft saves one fan_in_fan_out for all layers, which is right for the last one that it adapted.
        matrices = [module for module, parts in self.adapter.parts.items() if "A" in parts]
        if len(matrices) == 1:
            return self.adapter.config.fan_in_fan_out
        weights = filter(None, (self._parameter(f"{module}.weight") for module in matrices))
        squares = [each for each in weights if _may_be_either_way(each, self._shape(each), self._base)]
        raise self.adapter.refusal(
            f"its files don't say whether a square weight is [out, in], as Linear's are, or [in, out], as "
            f"Conv1D's are: {listing(squares, 3)}. {_NAME_THE_MODEL}. Or list those that are [in, out], if "
            f"any: source.lora=[{{path: {self.adapter.name}, transposed: []}}]"
        )

    def _shape_error(self, name: str, wanted: Shape) -> WeightsmithError:
        return self.adapter.refusal(
            f"it is for a {name!r} of {list(wanted)}, and the base's is {list(self._shape(name))}. "
            "Is it for another model?"
        )
