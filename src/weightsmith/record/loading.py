"""When a model got a checkpoint's weights, and which of them it didn't get."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from weightsmith.errors import listing
from weightsmith.models.loading import without_wrappers
from weightsmith.record.draft import Mark
from weightsmith.record.events import Call, Recording
from weightsmith.record.expressions import passed_arguments
from weightsmith.record.matching import Match, StateDict, best_matches, globs_for
from weightsmith.record.snapshots import Snapshot
from weightsmith.record.timeline import Moment
from weightsmith.text import counted
from weightsmith.tracking.hooks.origins import is_user_code


class Loading(NamedTuple):
    moment: Moment
    state_dict: StateDict
    # Others that hold the same values, if nothing says which of them the script took.
    twins: list[StateDict]

    def adds_to(self, state: Snapshot) -> bool:
        """Whether it gave the model more of the checkpoint than that had in `state`."""
        return self.state_dict.count(self.moment.state.tensors) > self.state_dict.count(state.tensors)


def find_loading(
    recording: Recording, state_dicts: Sequence[StateDict], timeline: list[Moment], makers: list[Call]
) -> Loading | None:
    """The first moment at which a model held the most of one state dict."""
    # A constructor or a library may fetch a pretrained part by itself, and will do so again.
    inner = [call for call in makers if call.is_constructor or not is_user_code(call.code.co_filename)]
    fetched = {file for call in inner for file in recording.checkpoints_loaded_in(call)}
    own = [each for each in state_dicts if each.checkpoint.path not in fetched]
    # Under the seed of training, a new model may have a checkpoint's values without having loaded it.
    moments = [
        each for each in timeline if each.call not in makers or recording.checkpoints_loaded_in(each.call)
    ]
    return _best_loading(own, moments) or _best_loading(state_dicts, moments)


def loading_marks(
    loading: Loading, found: Match, timeline: list[Moment], state_dicts: Sequence[StateDict]
) -> Iterator[Mark]:
    """About the model's tensors that are not those of the state dict, and the other way round."""
    moment, state_dict, twins = loading
    missing, skipped, changed = _not_loaded(moment.state, found, timeline)
    hidden = hidden_by_strict([moment])
    if changed:
        text = (
            f"the script's {listing(changed, 3)} are not those of {state_dict}. Do that in a function that "
            "takes the model, and name it here."
        )
        yield Mark("TODO", "prepare", text)
    if skipped:
        text = f"the script never loads {_some(skipped)}, which {state_dict} has{hidden}. The recipe does."
        yield Mark("MISTAKE", "source", text)
    others = [each for each in state_dicts if each.checkpoint.path != state_dict.checkpoint.path]
    if missing and not best_matches(others, {name: moment.state.tensors[name] for name in missing}):
        text = f"{_some(missing)} are missing from {state_dict}{hidden}. They keep the constructor's values."
        yield Mark("MISTAKE", "load", text)
    if unused := _unexpected(moment.state, found):
        yield Mark("NOTE", "load", f"the model has no place for {_some(unused)} of {state_dict}.")
    if twins:
        text = f"{state_dict} holds the same values as {twins[0]}. See that it is the one that you mean."
        yield Mark("NOTE", "source", text)


def hidden_by_strict(moments: Sequence[Moment]) -> str:
    """The end of a sentence, if one of these moments is that of a lenient `load_state_dict`."""
    for moment in moments:
        if moment.call and moment.call.arguments.get("strict") is False:
            return f", and strict=False at {moment.call.site} hides that"
    return ""


def load_key(state: Snapshot, found: Match) -> dict[str, Any]:
    """The recipe's `load`. A tied tensor needs only one of its names."""
    stored = [without_wrappers(name) for name in found.names()]
    tensors = {without_wrappers(name): each for name, each in state.tensors.items()}
    tied = {tensors[name] for name in stored if name in tensors and not tensors[name].is_constant}
    absent = tensors.keys() - stored
    missing = [name for name in tensors if name in absent and tensors[name] not in tied and _matters(name)]
    keys = {
        "allow_missing": globs_for(missing, tensors),
        "allow_unexpected": globs_for(_unexpected(state, found), stored),
    }
    return {key: globs for key, globs in keys.items() if globs}


def _best_loading(choices: Sequence[StateDict], moments: list[Moment]) -> Loading | None:
    best = None
    most = 0
    for moment in moments:
        weights = moment.state.weights
        found = best_matches([each for each in choices if each.time < moment.time], weights)
        if not found:
            continue
        count = found[0].count(weights)
        is_replaced = best is not None and count == most and best.state_dict not in found
        if count > most or is_replaced:
            best, most = _chosen(moment, found), count
    return best


def _chosen(moment: Moment, found: list[StateDict]) -> Loading:
    """Of state dicts with the same values, such as raw and averaged weights, the one that the code names."""
    twins = [each for each in found if len(each.weights) == len(found[0].weights)]
    if len(twins) > 1 and moment.call:
        expressions = passed_arguments(moment.call.code, moment.call.site).values()
        keys = set().union(*(each.keys_used() for each in expressions))
        twins = [each for each in twins if each.place.rpartition("/")[2] in keys] or twins
    return Loading(moment, twins[0], twins[1:])


def _not_loaded(state: Snapshot, found: Match, timeline: list[Moment]) -> tuple[list[str], ...]:
    """The model's tensors that the checkpoint lacks, that the script skipped, and that it changed."""
    names = {without_wrappers(new): old for new, old in found.names().items()}
    stored = {name: names.get(without_wrappers(name), "") for name in state.tensors}
    loaded = [name for name, each in state.tensors.items() if found.state_dict.has(stored[name], each)]
    tied = {state.tensors[name] for name in loaded if not state.tensors[name].is_constant}
    missing, skipped, changed = [], [], []
    for name in sorted(state.tensors.keys() - loaded, key=list(state.tensors).index):
        now = state.tensors[name]
        if now in tied or not _matters(name):
            continue
        in_checkpoint = found.state_dict.weights.get(stored[name])
        if not _is_as_made(name, state, timeline) or (in_checkpoint and in_checkpoint.shape != now.shape):
            changed.append(name)
        elif in_checkpoint:
            skipped.append(name)
        else:
            missing.append(name)
    return missing, skipped, changed


def _is_as_made(name: str, state: Snapshot, timeline: list[Moment]) -> bool:
    """Whether a tensor is the one that its layer was made with, if perhaps cast."""
    layer = name.rpartition(".")[0]
    for moment in timeline:
        if name in moment.state.tensors and moment.state.modules.get(layer) is state.modules.get(layer):
            first, now = moment.state.tensors[name], state.tensors[name]
            return first == now or first.dtype != now.dtype
    return False


def _unexpected(state: Snapshot, found: Match) -> list[str]:
    wanted = set(map(without_wrappers, state.tensors))
    return [name for name in map(without_wrappers, found.names()) if name not in wanted]


def _matters(name: str) -> bool:
    """Batch norms load without their counter."""
    return not name.endswith("num_batches_tracked")


def _some(names: list[str]) -> str:
    return f"{counted(len(names), 'tensor')} ({listing(names, 3)})"
