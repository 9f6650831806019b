"""Whether the weights that we merge and dequantize are those that the model's own libraries make.

Every artifact is compared with a model that has our weights, so a fault in them would be on both sides. That
model must first equal the library's in every tensor. With an adapter, it must also give the outputs of peft
or diffusers, which runs that unmerged.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from msgspec.structs import replace

from weightsmith.checks.compare import output_error, outputs_differ
from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import Finding, Severity
from weightsmith.models.kinds.base import CannotOpenError, NoSignatureError, Opened
from weightsmith.models.loading import without_wrappers
from weightsmith.models.merge_signature import with_signature
from weightsmith.models.norms import norms_of
from weightsmith.models.runner import ModelRunner
from weightsmith.models.session import ModelInstance, ModelSession
from weightsmith.models.streaming.tensor import row_blocks
from weightsmith.models.targets import user_code
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.storage.libraries import library_version
from weightsmith.transforms.lora.adapter import USE_PEFT
from weightsmith.transforms.lora.diffusion import USE_DIFFUSERS, DiffusionLora
from weightsmith.transforms.lora.merge import Merge
from weightsmith.transforms.source import LoadedSource

# Both sides compute in float32, in another order.
_TENSOR_TOLERANCE = 2e-5
_OUTPUT_TOLERANCE = 1e-3
# For a model that its constructor makes in 16 bits, and for a library that dequantizes in them.
_HALF_TOLERANCE = 3e-2

# Of each row of a tensor: its product with a fixed random vector, and its length.
_Summary = tuple[torch.Tensor, torch.Tensor]


def library_findings(
    session: ModelSession, source: LoadedSource, spec: ModelSpec, root: Path
) -> list[Finding]:
    """The findings of comparing the source's weights with the libraries' own, which is done once."""
    if "libraries" not in session.remembered:
        session.remembered["libraries"] = list(_findings(session, source, spec, root))
    return list(session.remembered["libraries"])


def _findings(session: ModelSession, source: LoadedSource, spec: ModelSpec, root: Path) -> Iterator[Finding]:
    assert isinstance(spec.source, Source)
    try:
        if source.merge is not None:
            yield from _adapter_findings(session, source.merge, spec, root)
        elif spec.source.fold == ("scales",) and source.is_plain and not spec.source.mask:
            yield from _scale_findings(session)
        if session.is_unfolded:
            yield from _norm_findings(session)
        reason = session.why_not_opened
    except CannotOpenError as error:
        reason = str(error)
    if reason:
        yield Finding("own-reference", f"It is compared with our own reading of the source, since {reason}")


def _scale_findings(session: ModelSession) -> Iterator[Finding]:
    if not session.kind.makes_model:
        return
    ours = _summaries(session.as_loaded())
    session.make_room()
    with session.loading():
        opened = session.kind.open_dequantized()
    if opened and (names := _differing(ours, _summaries(opened.module), _HALF_TOLERANCE)):
        message = (
            f"source.fold gives other values than {session.spec.kind_name} does for {listing(names, 3)}. "
            "Check source.scale_block, if it is set. Or have the library dequantize the model, and save that."
        )
        yield Finding("source-differs", message)


def _norm_findings(session: ModelSession) -> Iterator[Finding]:
    """This needs no inputs, and also sees the layers that no graph calls."""
    ours = _summaries(session.as_loaded())
    session.make_room()
    with session.remade(replace(session.spec, prepare=())) as unfolded, session.loading():
        for norm in norms_of(unfolded.module, session.spec.norm_folds):
            norm.remove()
        theirs = _summaries(unfolded.module)
        is_half = any(each.element_size() < 4 for each in unfolded.module.parameters())
    tolerance = _HALF_TOLERANCE if is_half or session.fold_precisions else _TENSOR_TOLERANCE
    if names := _differing(ours, theirs, tolerance):
        message = (
            f"source.fold gives other values than the model's own norm does for {listing(names, 3)}. "
            "For spectral norm, set source.spectral_dim to the model's `dim`."
        )
        yield Finding("source-differs", message)


def _adapter_findings(session: ModelSession, merge: Merge, spec: ModelSpec, root: Path) -> Iterator[Finding]:
    assert isinstance(spec.source, Source)
    if spec.norm_folds:
        message = "peft can't run the adapter on a model whose norms are folded, so the merge is not checked."
        yield Finding("merge-unchecked", message, Severity.WARNING)
        return
    if library_version("peft") is None:
        yield Finding("merge-unchecked", "peft checks the merge, and is not installed. Run: pip install peft")
        return
    from weightsmith.models.adapters import with_adapters

    is_diffusion = any(isinstance(targets.adapter, DiffusionLora) for targets in merge.targets)
    library, remedy = ("diffusers", USE_DIFFUSERS) if is_diffusion else ("peft", USE_PEFT)
    # `prepare` is not written for peft's layers, and the inputs are those of the prepared model.
    graphs = [] if spec.prepare else [ModelRunner(session, graph, root) for graph in _graphs(session, spec)]
    inputs = [graph.example().inputs for graph in graphs]
    with _merged_model(session, merge, spec.source) as merged:
        our_outputs = [
            graph.with_instance(merged).run(each) for graph, each in zip(graphs, inputs, strict=True)
        ]
        ours = _summaries(merged.unprepared())
        is_half = any(each.element_size() < 4 for each in merged.module.parameters())
    try:
        with user_code(f"loading the adapter with {library}"), torch.no_grad(), session.loading():
            adapted = with_adapters(session.base_model(merge), merge)
        with session.with_loader(lambda: Opened(adapted.module), prepared=False) as unmerged:
            outputs = [
                graph.with_instance(unmerged).run(each) for graph, each in zip(graphs, inputs, strict=True)
            ]
        with user_code(f"merging the adapter with {library}"), torch.no_grad(), session.loading():
            merged_theirs = adapted.merged()
        theirs = _summaries(merged_theirs)
    except WeightsmithError as error:
        yield Finding("merge-unchecked", f"The merge can't be compared with that of {library}: {error}")
        return

    problems = []
    if names := _differing(ours, theirs, _HALF_TOLERANCE if is_half else _TENSOR_TOLERANCE):
        problems.append(f"it has other values in {listing(names, 3)}")
    for found, wanted in zip(our_outputs, outputs, strict=True):
        if outputs_differ(found, wanted, _HALF_TOLERANCE if is_half else _OUTPUT_TOLERANCE):
            error_size = max(output_error(found[name], wanted[name]) for name in wanted)
            problems.append(f"its outputs have an error of {error_size:.2g}")
            break
    if problems:
        message = (
            f"The merged model is not the one that {library} makes of the base and the adapter: "
            f"{', and '.join(problems)}. {remedy}"
        )
        yield Finding("source-differs", message)


def _merged_model(
    session: ModelSession, merge: Merge, source: Source
) -> AbstractContextManager[ModelInstance]:
    """The model right after the merge. That is the reference, unless a mask follows."""
    if source.mask:
        return session.with_weights(merge.weights)
    return nullcontext(session.reference())


def _graphs(session: ModelSession, spec: ModelSpec) -> list[ModelSpec]:
    """The model's calls. A format that runs the model in its own way leaves them to the kind."""
    if spec.kind and not spec.runnable:
        try:
            spec = with_signature(spec, session.signature())
        except NoSignatureError:
            return []
    return list(spec.by_graph().values()) if spec.runnable else []


def _summaries(module: torch.nn.Module) -> dict[str, _Summary]:
    """Enough of each float tensor to compare it later, so that two models needn't be in memory together."""
    summaries = {}
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
            matrix = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
            vector = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0))
            products, lengths = [], []
            for block in row_blocks(matrix):
                rows = block.cpu().float().nan_to_num(0, 0, 0)
                products.append(rows @ vector)
                lengths.append(torch.linalg.vector_norm(rows, dim=1))
            summaries[without_wrappers(name)] = torch.cat(products), torch.cat(lengths)
    return summaries


def _differing(ours: Mapping[str, _Summary], theirs: Mapping[str, _Summary], tolerance: float) -> list[str]:
    """The names of our tensors in which a row is not the library's."""
    names = []
    for name, (products, lengths) in ours.items():
        if (
            name not in theirs
            or theirs[name][0].shape != products.shape
            or ((products - theirs[name][0]).abs() > tolerance * lengths.maximum(lengths.mean())).any()
        ):
            names.append(name)
    return names
