"""`format: sparse`: a safetensors file that leaves the zeros out."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from weightsmith.errors import listing
from weightsmith.formats.base import Details
from weightsmith.formats.search_space import SearchSpace, Step
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights


class SparseOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: sparse`."""

    encoding: Annotated[
        Literal["auto", "bitmask", "csr", "coo"],
        doc("How tensors are stored; auto takes the smallest for each."),
    ] = "auto"


class _SparsitySpace(SearchSpace):
    # The weights are dense again once they are loaded, so pruning can't lower the latency.
    goals = ("size",)

    def label(self, step: Step) -> str:
        if not step:
            return "not pruned"
        return f"{step['prune']['sparsity']:.0%} pruned"


class SparseFormat(WeightsFormat[SparseOptions]):
    """Stores each tensor as a bitmask, CSR or COO encoding, or dense where that is smaller."""

    options_type = SparseOptions
    suffix = ".sparse.safetensors"
    is_renamable = True
    keeps_state_dict = True

    def expected(self, materials: Materials) -> Weights:
        from weightsmith.checkpoints.sparse.encode import storable

        return storable(super().expected(materials))

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.sparse.encode import Sieve, assemble, encode, storable
        from weightsmith.checkpoints.writers.safetensors import write_safetensors
        from weightsmith.tensors.batches import map_tensors
        from weightsmith.transforms.prune import sparsity_of

        stored = storable(weights)
        with Sieve(path.parent) as sieve:
            sieved = map_tensors(sieve.sieve, stored.names_by_tensor(), materials.threads)
            encoded = {result.tensor: encode(result, self.options.encoding) for result in sieved}
            write_safetensors(path, *assemble(stored, encoded), materials.threads)

        sparsity = sparsity_of(stored, {result.tensor: result.zeros for result in sieved})
        rows = sparsity["tensors"]
        for tensor, (name, *tied_names) in stored.names_by_tensor().items():
            rows[name] |= {"encoding": encoded[tensor].encoding, "size": encoded[tensor].nbytes}
            for tied_name in tied_names:
                rows[tied_name] |= {"encoding": "tied", "size": 0}
        sparsity["size"] = sum(result.nbytes for result in encoded.values())
        sparsity["dense_size"] = stored.nbytes

        details: Details = {"sparsity": sparsity}
        omitted = [name for name in weights.extras if name not in stored.extras]
        if omitted:
            details["omitted"] = omitted
        return details

    def read(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "")[1]

    def search_space(self) -> SearchSpace:
        # The recipe's other keys of `prune` stay in force.
        prune = {}
        if self.job.options["prune"]:
            prune = self.job.options["prune"] | {"pattern": None}
        ladder = [{"prune": prune | {"sparsity": percent / 100}} for percent in range(99, 0, -1)]
        return _SparsitySpace({"prune": None}, ladder)

    def summary(self, details: Details) -> str:
        summary = super().summary(details)
        if "omitted" in details:
            summary += f", can't hold {listing(details['omitted'], 2)}"
        saves_nothing = details["sparsity"]["size"] > 0.99 * details["sparsity"]["dense_size"]
        if saves_nothing and self.options.encoding == "auto":
            summary += ", no smaller than dense (see source.mask and prune)"
        return summary
