"""Models that draw random numbers: whether a graph can hold them, and whether a file really does."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from weightsmith.checks.compare import output_error, outputs_differ
from weightsmith.checks.traits import survey
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.draws import Draw, record_draws
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.saved_state import same_values
from weightsmith.models.seeding import ENDS, End, draw_next_at
from weightsmith.models.targets import user_code

# Several seeds are tried, since a yes-or-no draw can come out the same a few times.
_TRIES = 12
_OTHER_SEEDS = 3
# Rounding can swallow noise that moves an output by less.
_ABOVE_ROUNDING = 5e-3
_Pair = tuple[torch.Tensor, torch.Tensor]
_REMEDY = "Make the noise an input, or switch it off."


@dataclass
class Noise:
    """What the source model draws."""

    # Whether any of torch's random numbers flow into the outputs, even if they are multiplied by zero.
    is_drawn: bool = False
    # The operators that change the outputs, each with the first place where it does.
    operators: dict[str, str] = field(default_factory=dict)
    # Why no graph can hold it.
    problem: str = ""


def noise_of(model: ModelRunner) -> Noise:
    example = model.example()
    return model.remembered(["noise", model.key(example)], lambda: _find(model, example))


def refuse_lost_noise(model: ModelRunner, format_name: str, keeps: Callable[[str], bool]) -> None:
    noise = noise_of(model)
    if noise.problem:
        raise WeightsmithError(noise.problem)
    for operator, place in noise.operators.items():
        if not keeps(operator):
            raise WeightsmithError(
                f"{place} draws random numbers with torch's `{operator}`, which a file of format "
                f"{format_name} can't do in a way that can be checked. {_REMEDY}"
            )


def check_noise(model: ModelRunner, case: Case, run: Runner, tolerance: float | None) -> dict[str, Any]:
    """Compare under other seeds. The usual one is the export's too, so frozen noise passes with it.

    `tolerance` is None for a lossy file, which only has to follow the noise as the model does.
    """
    operators = noise_of(model).operators
    expected, actual = model.reference(case), run(case.inputs)
    varied = 0
    for salt in range(1, _TRIES + 1):
        with model.reseeded(salt):
            with model.session.as_source():
                other_expected = model.run(case.inputs)
            other_actual = run(case.inputs)
        for name in expected:
            pairs = (actual[name], other_actual[name]), (expected[name], other_expected[name])
            if not _follows(*pairs, tolerance):
                operator, place = next(iter(operators.items()))
                in_file, in_model = (output_error(second, first) for first, second in pairs)
                raise CheckError(
                    f"its noise is frozen, missing or scaled wrongly: other random numbers move output "
                    f"'{name}' by {in_file:.2g} in the file and by {in_model:.2g} in the model. "
                    f"They come from `{operator}` in {place}."
                )
        varied += outputs_differ(other_expected, expected)
        if varied == _OTHER_SEEDS:
            break
    return {"operators": sorted(operators), "seeds": salt + 1}


def _follows(actual: _Pair, expected: _Pair, tolerance: float | None) -> bool:
    """Whether an output of the file changes between two seeds as the model's does."""
    moves, stays = output_error(expected[1], expected[0]), same_values(*actual)
    if tolerance is not None:
        allowed = 3 * max(tolerance, output_error(actual[0], expected[0]))
        is_label = not expected[0].is_floating_point()
        if output_error(actual[1], expected[1]) > allowed and (stays or not is_label):
            return False
    if len({each.shape for each in (*actual, *expected)}) > 1:
        return expected[0].shape == expected[1].shape or not stays or tolerance is None
    if not moves > _ABOVE_ROUNDING or expected[0].numel() < 4 or not expected[0].is_floating_point():
        return True
    in_file, in_model = ((second - first).double().flatten() for first, second in (actual, expected))
    slope = float(in_file @ in_model / (in_model @ in_model))
    # A lossy file's error has no particular direction, whereas wrong noise correlates with the model's noise.
    is_aligned = (in_file - slope * in_model).norm() < in_model.norm() * max(slope, 1) / 4
    return not (is_aligned and abs(slope - 1) > 1 / 3)


def _find(model: ModelRunner, example: Case) -> Noise:
    seen, expected = survey(model), model.reference(example)
    # The ends of the range show a branch that is seldom taken.
    salts: list[int | End] = [*ENDS, *range(1, _TRIES)]
    reseeded = (_with_others_reseeded(model, example, salt) for salt in salts)
    if seen.drawn.others and (
        not seen.is_repeatable or any(outputs_differ(each, expected) for each in reseeded)
    ):
        source, place = next(iter(seen.drawn.others.items()))
        return Noise(
            problem=f"{place} draws random numbers with {source}, and an export would freeze them into "
            "constants. Draw them with torch (randn, rand and the like), or make the noise an input."
        )
    if seen.is_repeatable and not seen.drawn.with_torch:
        return Noise()
    draws, outputs = record_draws(model, example.inputs)

    def first_that_matters(chosen: Callable[[Draw], bool]) -> Draw | None:
        indices = [index for index, draw in enumerate(draws) if chosen(draw)]
        ends = (
            ENDS if any(draws[index].leaves_tensors and not draws[index].is_live for index in indices) else ()
        )
        for salt in (*range(_TRIES if indices else 0), *ends):
            if outputs_differ(record_draws(model, example.inputs, indices, salt)[1], outputs):
                return min((draws[index] for index in indices), key=lambda draw: not draw.is_live)
        return None

    def refused(draw: Draw, why: str) -> Noise:
        return Noise(problem=f"{draw.place} draws random numbers with torch's `{draw.operator}`, {why}")

    if draw := first_that_matters(lambda each: each.arguments.get("generator") is not None):
        return refused(draw, "from a generator of its own, which a file doesn't have. Leave `generator` out.")
    if draw := first_that_matters(lambda each: not each.is_live):
        return refused(
            draw,
            "and turns them into a Python value, which an export would freeze. Use tensor operations such "
            "as torch.where, or make the noise an input.",
        )
    found = {
        operator: first_that_matters(lambda each: each.operator == operator)  # noqa: B023
        for operator in dict.fromkeys(draw.operator for draw in draws if draw.is_live)
    }
    live = [draw for draw in found.values() if draw]
    if live and not any(_with_other_seeds(model, example)):
        return refused(live[0], f"but seeds them itself, and a file would draw others each time. {_REMEDY}")
    return Noise(any(draw.is_live for draw in draws), {draw.operator: draw.place for draw in live})


def _with_other_seeds(model: ModelRunner, case: Case) -> Iterator[bool]:
    for salt in range(1, 4 * _TRIES):
        with model.reseeded(salt):
            outputs = model.run(case.inputs)
        yield outputs_differ(outputs, model.reference(case))


def _with_others_reseeded(model: ModelRunner, case: Case, salt: int | End) -> Tensors:
    """The outputs when all but torch draw other numbers."""
    with model.isolated(), user_code("running the model"):
        if isinstance(salt, int):
            random.seed(model.spec.seed + salt)
            np.random.seed((model.spec.seed + salt) % 2**32)
        else:
            draw_next_at(salt)
        result = model.call(*(tensor.clone() for tensor in case.inputs.values()))
        return {name: each.clone() for name, each in name_outputs(result, model.spec.outputs).items()}
