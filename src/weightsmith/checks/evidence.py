"""Notices when agreeing with the source model on the cases would prove little."""

from contextlib import suppress

import torch

from weightsmith.checks.cases import Cases
from weightsmith.checks.compare import output_error, outputs_differ
from weightsmith.checks.traits import survey
from weightsmith.checks.warnings import Warn
from weightsmith.errors import listing
from weightsmith.models.inputs import Case
from weightsmith.models.observing import observe
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.saved_state import same_values
from weightsmith.models.seeding import seeded
from weightsmith.models.targets import UserCodeError, user_code

_COUNTED_CALLS = 32


def warn_of_weak_outputs(cases: Cases, has_metric: bool, warn: Warn) -> None:
    model = cases.model
    example, first = cases[0]
    unchecked = [name for name in first if model.spec.output(name).compare == "metric"]
    if unchecked and not has_metric:
        warn(
            "unchecked-output",
            f"{_outputs(unchecked)} left to check.metric, and this artifact has none. Give it one.",
        )
    names = [name for name in first if name not in unchecked]
    empty, flat, fixed, inputs_vary = set(names), set(names), set(names), False
    for case, outputs in cases:
        inputs_vary = inputs_vary or not all(_repeats(example.inputs[n], x) for n, x in case.inputs.items())
        empty -= {name for name in empty if outputs[name].numel()}
        flat -= {name for name in flat if not _is_flat(first[name], outputs[name])}
        fixed -= {name for name in fixed if not _repeats(first[name], outputs[name])}
        if not (empty or flat) and len(fixed) < len(names):
            break
    remedy = "Give the inputs real data on which the model has something to say."
    constant = [name for name in names if name in flat or (inputs_vary and len(fixed) == len(names))]
    if has_metric:
        return
    if empty:
        found = _outputs([name for name in names if name in empty])
        warn("empty-output", f"{found} empty for every input tried, so any artifact would pass. {remedy}")
    elif constant:
        warn("constant-output", f"{_outputs(constant)} the same for every input tried. {remedy}")
    elif model.parameter_dtypes() and not observe(model, example, False).uses_weights:
        warn(
            "weights-unused",
            "no output depends on the weights, so any weights would pass. Check `call` and `outputs`.",
        )


def warn_of_what_a_graph_loses(model: ModelRunner, first: Case, second: Case, warn: Warn) -> None:
    """For a file that takes the model's place: it has only tensors in and out."""
    if lost := survey(model, between=second).lost:
        warn(
            "left-out-output",
            f"the model also returns {listing(lost, 3)}, and a file gives only tensors. "
            "Pick what you need with `outputs: {NAME: {at: PLACE}}`.",
        )
    if carried := model.remembered(["state", model.key(first)], lambda: _carried(model, first, second)):
        warn(
            "stateful-model",
            f"a call leaves state on the model ({carried}) that changes the next call, and the file starts "
            "afresh each time. Pass the state in and out, with `outputs.NAME.feeds`.",
        )


def warn_of_fused_attention(model: ModelRunner, cases: list[Case], warn: Warn) -> None:
    """The checks and the exporters turn torch's fused attention off, and a consumer of the model doesn't."""

    def differs(case: Case) -> bool:
        expected = model.reference(case)
        with suppress(UserCodeError), model.isolated(), user_code("running the model"):
            torch.backends.mha.set_fastpath_enabled(True)
            result = model.call(*(each.clone() for each in case.inputs.values()))
            found = name_outputs(result, model.spec.outputs)
            return any(output_error(found[name], expected[name]) > 1e-2 for name in found)
        return False

    def any_differs() -> bool:
        is_fused = any(isinstance(each, torch.nn.TransformerEncoder) for each in model.module.modules())
        return is_fused and any(map(differs, cases))

    if model.remembered(["fused", [model.key(case) for case in cases]], any_differs):
        warn(
            "fused-attention",
            "at inference, torch's TransformerEncoder leaves padded positions at zero and an export doesn't, "
            "so their outputs differ. Mask the padded positions before they reach an output.",
        )


def _carried(model: ModelRunner, first: Case, second: Case) -> str:
    """Where a call on the example leaves state that changes the next call, if it does."""
    expected, seen = model.reference(second), survey(model)
    # State that can't be undone shows as a call that doesn't repeat.
    is_clean = seen.is_repeatable and not seen.leaves_state
    if is_clean and seen.between == model.key(second) and first.dims == second.dims:
        return ""
    changed = ""
    try:
        with model.isolated(), user_code("running the model"):
            counts = _counts(model.module)
            if not is_clean:
                before = _attributes(model.module)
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


def _counts(model: torch.nn.Module) -> list[object]:
    """The model's whole numbers, and the lengths of its lists."""
    found: list[object] = []
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if (
                isinstance(value, torch.Tensor)
                and not torch.nn.parameter.is_lazy(value)
                and value.numel() == 1
            ):
                found.append(None if value.is_floating_point() or value.is_meta else value.item())
            elif type(value) in (int, list):
                found.append(len(value) if isinstance(value, list) else value)
    return found


def _attributes(model: torch.nn.Module) -> dict[str, object]:
    found: dict[str, object] = {}
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            version = value._version if isinstance(value, torch.Tensor) else None
            found[f"{prefix}.{name}".lstrip(".")] = id(value), version, isinstance(value, list) and len(value)
    return found


def _outputs(names: list[str]) -> str:
    quoted = listing(f"'{name}'" for name in names)
    return f"output {quoted} is" if len(names) == 1 else f"outputs {quoted} are"


def _is_flat(first: torch.Tensor, output: torch.Tensor) -> bool:
    """One number throughout. That is ordinary for a length or a mask, so only floats count."""
    if not (output.is_floating_point() and first.numel()):
        return False
    return bool((output == first.flatten()[0]).all())


def _repeats(first: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `other` holds nothing that `first` doesn't, in a batch of any size."""
    if first.ndim and first.shape[1:] == other.shape[1:] and 0 < len(first) != len(other):
        first = first[:1].expand_as(other)
    return same_values(first, other)
