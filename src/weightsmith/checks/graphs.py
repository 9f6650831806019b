"""Sharing an artifact's `check` among its graphs, so that each is held to something.

The gates and the score judge the main graph. A graph that feeds another is judged by what that one makes of
its outputs. Every other output of a lossy artifact needs a tolerance.
"""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from weightsmith.checks.measures import Chain
from weightsmith.checks.plan import CheckPlan, Split
from weightsmith.checks.samples import FEW_SAMPLES, MANY_SAMPLES, SHORTEST_STREAM, Sampling
from weightsmith.checks.verdicts import Thresholds
from weightsmith.models.tensor_store import TensorStore
from weightsmith.schema.artifact import Check
from weightsmith.schema.model import ModelSpec


@dataclass(frozen=True)
class GraphRole:
    """One graph's part in the check of an artifact."""

    # The keys that hold for this graph.
    check: Check
    is_main: bool
    # Whether any graph of the artifact has a gate.
    has_gate: bool
    # It is the same for all graphs, since one's samples become another's.
    sampling: Sampling
    chain: Chain
    # For a lossy artifact: the outputs without a tolerance of their own that become state, and those that
    # become another graph's inputs, if that graph judges them.
    state: frozenset[str] = frozenset()
    judged_later: frozenset[str] = frozenset()

    def passed_on(self, outputs: list[str]) -> frozenset[str]:
        """Which of the graph's outputs have no tolerance. State needs another output to show in."""
        if self.check.steps == 1 or (set(outputs) <= self.state and not self.judged_later):
            return self.judged_later
        return self.state | self.judged_later

    def explain_unbounded(self, message: str) -> str:
        """The message that asks for a tolerance, with the reason if the artifact has a gate or a score."""
        if self.is_main:
            return message
        return (
            f"{message}\n  A gate or a metric judges only the main graph. If this graph's output is "
            "another's input, say so with `feeds: GRAPH.INPUT`, and a gate judges both."
        )


def main_graph(spec: ModelSpec) -> str:
    """The first graph whose first output goes to no other graph."""
    graphs = spec.by_graph()
    linked = {(link.graph, link.output) for link in spec.links}
    return next(name for name in graphs if (name, next(iter(graphs[name].outputs), "")) not in linked)


def role_of(
    name: str, spec: ModelSpec, plan: CheckPlan, split: Split | None, store: TensorStore
) -> GraphRole:
    """The role of one of the graphs in `spec`. `store` is for the outputs that they hand on."""
    graph, check, main = spec.by_graph()[name], plan.check, main_graph(spec)
    links = [link for link in spec.links if link.graph == name]
    state: set[str] = set()
    judged_later: set[str] = set()
    if plan.is_lossy:
        # A metric calls the main graph alone, on inputs of its own.
        only_scored = check.metric is not None and check.tolerance is None and not check.has_gate
        judged_later = {link.output for link in links if not (link.to_graph == main and only_scored)}
        state = set(graph.feeds)
    return GraphRole(
        check if name == main else _for_other_graph(check, graph),
        is_main=name == main,
        has_gate=check.has_gate and (name == main or bool(spec.links)),
        sampling=_sampling(spec, plan, split),
        chain=Chain(store, frozenset(link.output for link in links)),
        state=frozenset(state - graph.tolerances.keys()),
        judged_later=frozenset(judged_later - graph.tolerances.keys()),
    )


def as_component(role: GraphRole, graph: ModelSpec, plan: CheckPlan) -> GraphRole:
    """The role of a graph that is also run as a part of the whole model, which is then the main graph."""
    judged_later: set[str] = set()
    if plan.is_lossy:
        judged_later = set(graph.outputs) - graph.tolerances.keys()
    check = _for_other_graph(plan.check, graph)
    return dataclasses.replace(role, check=check, is_main=False, judged_later=frozenset(judged_later))


def _for_other_graph(check: Check, graph: ModelSpec) -> Check:
    """Labels and scores belong to the main graph. Top-1 also holds wherever an output names its classes."""
    has_classes = any(graph.output(name).class_axis is not None for name in graph.outputs)
    top1 = check.top1 if has_classes else None
    return replace(check, top1=top1, cosine=None, metric=None, accuracy_drop=None)


def _sampling(spec: ModelSpec, plan: CheckPlan, split: Split | None) -> Sampling:
    check = plan.check
    most = FEW_SAMPLES
    if plan.is_lossy or check.has_gate:
        most = MANY_SAMPLES
    elif any(graph.feeds for graph in spec.by_graph().values()):
        most = SHORTEST_STREAM
    # Only real samples judge a lossy graph, so they must show whether it mixes the samples of a batch.
    together = plan.is_lossy and plan.is_graph and not spec.links
    is_default = check.samples is None
    is_exact = Thresholds(check, plan.is_lossy, plan.precisions).is_exact
    return Sampling(
        check.samples or most, is_default, check.steps, split, together, is_default and not is_exact
    )
