"""Findings for an artifact that agrees with the source model where that proves little.

The cases may show nothing of the weights or of real inputs, or the model may do what no file can.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, suppress

import torch

from weightsmith.checks.cases import Cases
from weightsmith.checks.compare import output_error, outputs_differ
from weightsmith.checks.inputs import TestInputs
from weightsmith.checks.measures import Measurements
from weightsmith.checks.samples import spread
from weightsmith.checks.traits import traits_of
from weightsmith.checks.verdicts import Thresholds
from weightsmith.errors import listing
from weightsmith.findings import Finding, Severity, Warn
from weightsmith.models.analysis.control_flow import observe
from weightsmith.models.cpu_only import fusing_attention
from weightsmith.models.inputs import Case
from weightsmith.models.outputs import name_outputs
from weightsmith.models.placement import torch_threads
from weightsmith.models.runner import ModelRunner
from weightsmith.models.saved_state import same_values
from weightsmith.models.seeding import seeded
from weightsmith.models.targets import UserCodeError, user_code
from weightsmith.models.torch_internals import change_count
from weightsmith.schema.artifact import Check

# A model that counts its calls is called this often, to see whether a later call differs.
_COUNTED_CALLS = 32
# The most cases that are also run with torch's fused attention.
_MOST_FUSED = 64


def warn_of_weak_outputs(cases: Cases, has_metric: bool, warn: Warn) -> None:
    """Warn of outputs that a wrong artifact would give too. With a metric, that decides instead."""
    if has_metric:
        return
    model = cases.model
    example, outputs = cases[0]
    unchecked = [name for name in outputs if model.spec.output(name).compare == "metric"]
    if unchecked:
        warn(
            "unchecked-output",
            f"{_outputs(unchecked)} left to check.metric, and this artifact has none. Give it one.",
        )
    empty, constant = _empty_and_constant(cases, [name for name in outputs if name not in unchecked])
    remedy = "Give the inputs real data on which the model has something to say."
    if empty:
        warn(
            "empty-output",
            f"{_outputs(empty)} empty for every input tried, so any artifact would pass. {remedy}",
        )
    elif constant:
        warn("constant-output", f"{_outputs(constant)} the same for every input tried. {remedy}")
    elif model.parameter_dtypes() and not observe(model, example, traced=False).uses_weights:
        warn(
            "weights-unused",
            "no output depends on the weights, so any weights would pass. Check `call` and `outputs`.",
        )


def warn_of_what_a_graph_loses(model: ModelRunner, first: Case, second: Case, warn: Warn) -> None:
    """Warn of results and state that a file in the model's place lacks: it has only tensors in and out."""
    if lost := traits_of(model, between=second).left_out:
        warn(
            "left-out-output",
            f"the model also returns {listing(lost, 3)}, and a file gives only tensors. "
            "Pick what you need with `outputs: {NAME: {at: PLACE}}`.",
        )
    if state := carried_state(model, first, second):
        warn("stateful-model", state)


def carried_state(model: ModelRunner, first: Case, second: Case) -> str:
    """A sentence on state that a call on `first` leaves for the call on `second`. Empty if there is none."""
    place = model.remembered(["state", model.key(first)], lambda source: _carried(source, first, second))
    if not place:
        return ""
    return (
        f"a call leaves state on the model ({place}) that changes the next call, and the file starts "
        "afresh each time. Pass the state in and out, with `outputs.NAME.feeds`."
    )


def warn_of_fused_attention(cases: Cases, warn: Warn) -> None:
    """The checks and the exporters turn torch's fused attention off, and a consumer of the model doesn't."""
    model = cases.model
    # Any of the samples may be the first with padding.
    places = spread(len(cases), _MOST_FUSED)

    def has_encoder(source: ModelRunner) -> bool:
        return any(isinstance(each, torch.nn.TransformerEncoder) for each in source.module.modules())

    def any_differs(source: ModelRunner) -> bool:
        return any(_differs_when_fused(source, cases[index][0]) for index in places)

    question = ["fused", [cases.key(index) for index in places]]
    if model.remembered("has an encoder", has_encoder) and model.remembered(question, any_differs):
        warn(
            "fused-attention",
            "at inference, torch's TransformerEncoder leaves padded positions at zero and an export doesn't, "
            "so their outputs differ. Mask the padded positions before they reach an output.",
        )


def noise_finding(inputs: TestInputs, has_samples: bool, thresholds: Thresholds) -> Finding | None:
    """A lossy artifact's error, and any artifact's gate, say little unless the samples are real."""
    model = inputs.origin.model
    is_synthetic = bool(model.inputs.batches and model.inputs.batches.is_synthetic)
    if has_samples and not (is_synthetic and thresholds.is_lossy):
        name = _input_without_values(model, ()) or _input_without_values(inputs.model, inputs.feeders)
        if name and thresholds.is_lossy:
            return Finding(
                "noise-samples",
                f"it is lossy, and its input '{name}' was noise beside the real samples of the others. "
                "Give that input `data`, or a `range` or `fill` that fits its real values.",
            )
        return None

    key = "samples" if model.spec.kind else f"inputs.{next(iter(model.tensors))}.data"
    compared_on, remedy = "noise", f"Give `{key}` some real samples."
    if is_synthetic:
        compared_on = "the built-in, made-up samples"
    elif model.inputs.data:
        compared_on = "samples that had to be repeated to fill the inputs' sizes"
        remedy = "Give it longer samples, or make the axis dynamic."
    if thresholds.check.has_gate and not thresholds.is_exact:
        message = (
            f"its gate saw only {compared_on}, so it says nothing about the answers on real inputs. {remedy}"
        )
        return Finding("noise-samples", message, Severity.FAILURE)
    if thresholds.is_lossy:
        message = (
            f"it is lossy, and was compared on {compared_on}, which says little about its error on real "
            f"inputs. {remedy}"
        )
        return Finding("noise-samples", message)
    return None


def weak_gate_findings(measured: Measurements, check: Check) -> list[Finding]:
    """An accuracy proves nothing if an artifact that gives one answer to everything would reach it."""
    accuracies = measured.accuracies()
    if check.accuracy_drop is None or accuracies is None or measured.predictions is None:
        return []
    source, constant = accuracies[0], measured.predictions.commonest_share()
    if source - constant > check.accuracy_drop:
        return []
    message = (
        f"the source model's accuracy is {source:.1%}, and always answering with the commonest label gives "
        f"{constant:.1%}, so check.accuracy_drop would pass that too. See that the labels are in the "
        "samples' order, or use check.top1."
    )
    return [Finding("weak-gate", message)]


def _empty_and_constant(cases: Cases, names: list[str]) -> tuple[list[str], list[str]]:
    """Which of these outputs are empty in every case, and which are the same in every case."""
    example, first = cases[0]
    empty, flat, repeated = names, names, names
    inputs_vary = False
    for case, outputs in cases:
        if not inputs_vary:
            inputs_vary = not all(_repeats(example.inputs[name], x) for name, x in case.inputs.items())
        empty = [name for name in empty if not outputs[name].numel()]
        flat = [name for name in flat if _is_flat(first[name], outputs[name])]
        repeated = [name for name in repeated if _repeats(first[name], outputs[name])]
        if not (empty or flat) and repeated != names:
            break
    # One output that never changes is ordinary, as a table of anchors is. All of them together are not.
    if inputs_vary and repeated == names:
        return empty, names
    return empty, flat


def _input_without_values(model: ModelRunner, received: Collection[str]) -> str | None:
    """The name of a float input that gets noise: the recipe gives it no values, and no output feeds it."""
    fed = {*model.spec.feeds.values(), *received}
    for name, spec in model.tensors.items():
        has_values = any(key is not None for key in (spec.data, spec.range, spec.fill))
        if "float" in spec.dtype and not has_values and name not in fed:
            return name
    return None


def _differs_when_fused(model: ModelRunner, case: Case) -> bool:
    expected = model.reference(case)
    with suppress(UserCodeError), model.isolated(), fusing_attention(), user_code("running the model"):
        result = model.call(*(each.clone() for each in case.inputs.values()))
        fused = name_outputs(result, model.spec.outputs)
        return any(output_error(fused[name], expected[name]) > 1e-3 for name in fused)
    return False


def _carried(model: ModelRunner, first: Case, second: Case) -> str:
    """Where a call on the example leaves state that changes the next call, if it does."""
    expected, traits = model.reference(second), traits_of(model)
    # State that can't be undone shows as a call that doesn't repeat.
    is_clean = traits.is_repeatable and not traits.leaves_state
    if is_clean and traits.between == model.key(second) and first.dims == second.dims:
        return ""
    changed = ""
    try:
        with _threads_of_reference(model, second), model.isolated(), user_code("running the model"):
            counts = _counts(model.module)
            if not is_clean:
                before = _attributes(model.module)
                # Under another seed, so that random numbers which it keeps show in the next call.
                with seeded((model.spec.seed + 1) % 2**32):
                    model.call(*(each.clone() for each in first.inputs.values()))
                after = _attributes(model.module)
                changed = listing([f"'{name}'" for name in after if before.get(name) != after[name]], 3)
            # A model that counts its calls may change only after a warm-up, or at every so many frames.
            for _ in range(_COUNTED_CALLS):
                earlier, counts = counts, _counts(model.module)
                with seeded(model.spec.seed):
                    result = model.call(*(each.clone() for each in second.inputs.values()))
                if outputs_differ(name_outputs(result, model.spec.outputs), expected, 1e-5):
                    return changed or "outside its attributes"
                if counts == earlier:
                    break
    except UserCodeError:
        return "a later call fails"
    return ""


def _threads_of_reference(model: ModelRunner, case: Case) -> AbstractContextManager[None]:
    """Compute on as many threads as the case's reference had.

    An export records it on the recipe's threads, and the checks may have more. That changes the last bits,
    which a step such as `angle` can turn into a large difference.
    """
    session = model.session
    is_from_export = model.key(case) in session.reference_outputs.index.maps[-1]
    return torch_threads(session.spec.threads if is_from_export else session.threads)


def _counts(model: torch.nn.Module) -> list[object]:
    """What could count the model's calls: its integers, and the lengths of its lists."""
    counts: list[object] = []
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if type(value) is int:
                counts.append(value)
            elif type(value) is list:
                counts.append(len(value))
            elif _is_one_integer(value):
                counts.append(value.item())
    return counts


def _is_one_integer(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return value.numel() == 1 and not value.is_floating_point() and not value.is_meta


def _attributes(model: torch.nn.Module) -> dict[str, object]:
    """For each attribute and buffer, something that changes when it is replaced or changed in place."""
    marks: dict[str, object] = {}
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            changes = 0
            if isinstance(value, torch.Tensor):
                changes = change_count(value)
            elif isinstance(value, list):
                changes = len(value)
            marks[f"{prefix}.{name}".lstrip(".")] = id(value), changes
    return marks


def _outputs(names: list[str]) -> str:
    quoted = listing(f"'{name}'" for name in names)
    if len(names) == 1:
        return f"output {quoted} is"
    return f"outputs {quoted} are"


def _is_flat(first: torch.Tensor, output: torch.Tensor) -> bool:
    """Whether it is one number throughout. That is ordinary for a length or a mask, so only floats count."""
    if not (output.is_floating_point() and first.numel()):
        return False
    return bool((output == first.flatten()[0]).all())


def _repeats(first: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `other` holds nothing that `first` doesn't, in a batch of any size."""
    if first.ndim and first.shape[1:] == other.shape[1:] and 0 < len(first) != len(other):
        first = first[:1].expand_as(other)
    return same_values(first, other)
