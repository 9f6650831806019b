import json

from weightsmith.plugin import GraphSpec, Input, ModelKind, Opened, Recognized


class TaggerKind(ModelKind):
    has_side_files = True  # A runtime's artifact is a folder, with tagger.json beside the graph.
    native_suffix = ""  # `format: native` writes a folder.

    @classmethod
    def recognize(cls, folder, checkpoint):
        return Recognized() if folder and (folder / "tagger.json").is_file() else None

    def file_patterns(self):
        return ("tagger.json",)

    def build(self):
        return make(self.folder)

    def signature(self, module):
        return GraphSpec({"features": Input(("batch", module.in_features))}, outputs=("scores",))

    def write_native(self, weights, path, threads):
        import torch

        self.write_side_files(path)
        state = {name: torch.from_numpy(tensor.array()) for name, tensor in weights.items()}
        torch.save(state, path / "weights.pt")

    def reopen(self, path):
        import torch

        module = make(path)
        report = module.load_state_dict(torch.load(path / "weights.pt"), strict=False)
        return Opened(module, report.missing_keys, report.unexpected_keys)


def make(folder):
    import torch

    return torch.nn.Linear(**json.loads((folder / "tagger.json").read_bytes()))
