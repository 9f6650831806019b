"""The keys that every artifact has. A format's options extend them."""

from typing import Annotated, Literal

import msgspec

from weightsmith.schema.base import DTYPE, Options, Size, Target, doc
from weightsmith.schema.model import Dims, Input, Outputs, Tolerance

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=1)]
FloatDType = Annotated[Literal["float32", "float16", "bfloat16"], DTYPE]
# These keys are merged over the recipe's, into the job's spec.
SIGNATURE_KEYS = ("call", "inputs", "dims", "outputs", "graphs")
# The keys that choose or zero tensors, and those that cast them.
SELECTION_KEYS = ("keep", "drop", "prune")
CAST_KEYS = ("dtype", "keep_dtype", "on_overflow")


class Prune(Options, frozen=True):
    """An artifact's `prune` key: which weights to zero."""

    sparsity: Annotated[Share | None, doc("The share of weights to zero, by magnitude.")] = None
    scope: Annotated[Literal["global", "layer"], doc("One threshold for all, or one per tensor.")] = "global"
    pattern: Annotated[Literal["2:4"] | None, doc("Keep the two largest of every four.")] = None
    only: Annotated[tuple[str, ...], doc("Globs of the tensors to prune.")] = ()
    except_: Annotated[tuple[str, ...], doc("Globs of tensors to spare.")] = msgspec.field(
        name="except", default=()
    )

    def __post_init__(self) -> None:
        if (self.sparsity is None) == (self.pattern is None):
            raise ValueError("give either sparsity or pattern")


class Check(Options, frozen=True):
    """An artifact's `check` key: the limits that it must meet to be published."""

    tolerance: Annotated[Tolerance | None, doc("The largest relative L2 error of an output.")] = None
    top1: Annotated[Share | None, doc("The least agreement of the first output's argmax.")] = None
    cosine: Annotated[Share | None, doc("The least mean cosine similarity of the first output's rows.")] = (
        None
    )
    max_size: Annotated[Size | None, doc("The largest total size, such as 50MB.")] = None
    metric: Annotated[Target | None, doc("An evaluation function, and its largest allowed max_drop.")] = None
    accuracy_drop: Annotated[Share | None, doc("The largest loss of accuracy against labels.")] = None
    samples: Annotated[Count | None, doc("How many real samples are compared.")] = None
    steps: Annotated[Count | None, doc("How many steps of state, or generated tokens, are compared.")] = None
    run: Annotated[bool, doc("If false, the file is only read back.")] = True
    accept: Annotated[tuple[str, ...], doc("Codes of failures and warnings that are known and wanted.")] = ()

    def __post_init__(self) -> None:
        if self.metric is not None and type(self.metric.get("max_drop")) not in (int, float):
            raise ValueError("metric needs max_drop, a number: how far the score may fall")
        if not self.run and self.bounds_outputs:
            raise ValueError("with `run: false` no outputs are compared, so leave out the limits on them")

    @property
    def bounds_outputs(self) -> bool:
        """Whether the recipe says how far the outputs may move."""
        return self.tolerance is not None or self.has_gate or self.metric is not None

    @property
    def has_gate(self) -> bool:
        """Whether the answers on the samples are held to top-1 agreement, accuracy or cosine similarity."""
        return self.top1 is not None or self.accuracy_drop is not None or self.cosine is not None

    @property
    def has_score(self) -> bool:
        """Whether the artifact is checked on a score of the model's task, such as accuracy."""
        return self.metric is not None or self.accuracy_drop is not None


class ArtifactOptions(Options, frozen=True, kw_only=True):
    """One entry of a recipe's `artifacts`."""

    format: Annotated[str, doc("What to write.")]
    from_: Annotated[str | None, doc("Start from another artifact of this recipe.")] = msgspec.field(
        name="from", default=None
    )
    file: Annotated[str | None, doc("The name under artifacts/RECIPE/.")] = None
    keep: Annotated[tuple[str, ...], doc("Globs of the tensors to keep.")] = ()
    drop: Annotated[tuple[str, ...], doc("Globs of the tensors to leave out.")] = ()
    prune: Annotated[Prune | None, doc("Zero the smallest weights.")] = None
    dtype: Annotated[FloatDType | None, doc("The type of floating tensors.")] = None
    keep_dtype: Annotated[tuple[str, ...], doc("Globs of tensors that keep their type.")] = ()
    on_overflow: Annotated[
        Literal["error", "keep", "clamp"], doc("What to do with values too large for dtype.")
    ] = "error"
    call: Annotated[str | None, doc("Replaces the recipe's call.")] = None
    inputs: Annotated[dict[str, Input | None], doc("Merged over the recipe's; null removes one.")] = {}  # noqa: RUF012
    dims: Annotated[Dims, doc("Merged over the recipe's dims.")] = {}  # noqa: RUF012
    outputs: Annotated[Outputs | None, doc("Replaces the recipe's outputs.")] = None
    graphs: Annotated[tuple[str, ...] | None, doc("Which of the recipe's graphs. Default: all.")] = None
    check: Annotated[Check, doc("What the artifact must meet to be published.")] = Check()
