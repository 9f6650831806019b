"""What the steps need to know about one ONNX artifact, with all that it inherits worked out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.onnx.options import INT4_OPSET, OnnxOptions


@dataclass(frozen=True)
class Settings:
    # This artifact's own options, which are the steps that are still to be taken.
    options: OnnxOptions
    # Whether it starts from another ONNX artifact, and not from the model.
    is_variant: bool
    is_lossy: bool
    opset: int
    exporter: str
    fold_constants: bool
    dynamic: list[str]
    metadata: dict[str, str]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    # The steps that this artifact or one of its parents takes.
    dtype: str | None
    quantize: str | None
    simplify: bool

    @property
    def final_opset(self) -> int:
        """The finished file's. `opset` is the export's."""
        return max(self.opset, INT4_OPSET) if self.quantize == "int4" else self.opset


def check_count(kind: str, given: Sequence[str], own: Sequence[str]) -> None:
    if given and len(given) != len(own):
        raise WeightsmithError(
            f"{kind}_names has {len(given)} ({listing(given)}), and the model {len(own)} ({listing(own)}). "
            f"Name every {kind}, in order."
        )


def check_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise WeightsmithError(
            f"'{repeated[0]}' is used twice, and an ONNX graph's inputs, outputs and initializers need "
            "names of their own. Set input_names or output_names."
        )
