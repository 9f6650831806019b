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
    encoding: Annotated[
        Literal["auto", "bitmask", "csr", "coo"],
        doc("How tensors are stored; auto takes the smallest for each."),
    ] = "auto"


class _Sparsities(SearchSpace):
    # Its weights are dense again when they are loaded.
    goals = ("size",)

    def label(self, step: Step) -> str:
        return f"{step['prune']['sparsity']:.0%} pruned" if step else "not pruned"


class SparseFormat(WeightsFormat[SparseOptions]):
    options_type = SparseOptions
    suffix = ".sparse.safetensors"
    is_renamable = True
    keeps_state_dict = True

    def expected(self, materials: Materials) -> Weights:
        from weightsmith.checkpoints.sparse.encode import storable

        return storable(super().expected(materials))

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.sparse.encode import assemble, encode, storable
        from weightsmith.checkpoints.sparse.sieve import Sieve
        from weightsmith.checkpoints.writers.safetensors import write_safetensors
        from weightsmith.tensors.batches import map_tensors
        from weightsmith.transforms.sparsity import sparsity_of

        held = storable(weights)
        with Sieve(path.parent) as sieve:
            sieved = map_tensors(sieve.sieve, held.names_by_tensor(), materials.threads)
            encoded = {each.tensor: encode(each, self.options.encoding) for each in sieved}
            write_safetensors(path, *assemble(held, encoded), materials.threads)
        sparsity = sparsity_of(held, {each.tensor: each.zeros for each in sieved})
        for tensor, (name, *others) in held.names_by_tensor().items():
            sparsity["tensors"][name] |= {
                "encoding": encoded[tensor].encoding,
                "size": encoded[tensor].nbytes,
            }
            for other in others:
                sparsity["tensors"][other] |= {"encoding": "tied", "size": 0}
        sparsity |= {"size": sum(each.nbytes for each in encoded.values()), "dense_size": held.nbytes}
        omitted = [name for name in weights.extras if name not in held.extras]
        return {"sparsity": sparsity} | ({"omitted": omitted} if omitted else {})

    def read(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "")[1]

    def search_space(self) -> SearchSpace:
        given = self.job.options["prune"]
        rest = given | {"pattern": None} if given else {}
        return _Sparsities(
            {"prune": None}, [{"prune": rest | {"sparsity": n / 100}} for n in range(99, 0, -1)]
        )

    def summary(self, details: Details) -> str:
        omitted = f", can't hold {listing(details['omitted'], 2)}" if "omitted" in details else ""
        pointless = details["sparsity"]["size"] > 0.99 * details["sparsity"]["dense_size"]
        advice = ", no smaller than dense (see source.mask and prune)" if pointless else ""
        return super().summary(details) + omitted + (advice if self.options.encoding == "auto" else "")
