"""Which files come along with a model, from a folder on this machine and from object storage."""

import fsspec
import pytest

from tests.engine.downloads.helpers import weights
from weightsmith.engine.activity import Activity
from weightsmith.engine.inputs import InputStamps, ProjectFolders
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import find_kind_files
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.storage import side_files

NAMED = ["config.json", "tokenizer.model", "video_preprocessor_config.json", "2_Dense/model.safetensors"]
NEW = [
    "LICENSE", "README.md", "new_config.json", "tokens.txt", "token_map.json", "voices/a.wav", "mel.npy",
    "loss_config.json", "scheduler/scheduler_config.json", "extras/deep/table.tsv", "catalog.json",
]  # fmt: skip
TRAINING = [
    "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "random_states_0.pkl", "trainer_state.json", "latest",
    "training_args.bin", "all_results.json", "trainer_log.jsonl", "train.log", "nohup.out", "metrics.csv",
    "training_loss.png", "events.out.tfevents.1.host", "checkpoint-5/config.json", "tmp-checkpoint-6/a.json",
    "instance_images/me.jpg", "class_data_dir/0.png", "reg_images/0.png", "train_images/a/0.png",
    "runs/a/b", "wandb/run/config.yaml", "logs/a.txt", "global_step5/a", "epoch_2/a.json", "a_step_9.wav",
    "best/config.json", "best/model.safetensors",
]  # fmt: skip
NEVER = [
    "pytorch_model.bin", "model.fp16-00001-of-00002.safetensors", "model.safetensors.index.fp16.json",
    "tf_model.h5", "flax_model.msgpack", "rust_model.ot", "q4.gguf", "model.onnx", "model.onnx_data",
    "onnx/config.json", "openvino/a.xml", "coreml/a.mlpackage/Manifest.json", "web/model.onnx", "web/a.json",
    "original/params.json", "original/consolidated.00.pth", "adapter_config.json", "SHA256SUMS", "data.zip",
    ".env", ".git/config", ".cache/a", "extras/.netrc", "prod.env", "hf_token.txt", "credentials.json",
    "kaggle.json", "rclone.conf", "cookies.txt", "env.txt", "train.csv", "my_data.jsonl", "data/a.tsv",
    "id_rsa", "modeling.py", "extras/run.sh", "env/pyvenv.cfg", "env/lib/a.txt", "a.json.tmp",
]  # fmt: skip


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def model(folder, *names):
    write(folder, [*NAMED, *names])
    (folder / "model.safetensors").write_bytes(weights())
    return folder


def found(root, path, outputs=(), lora=(), **options):
    root.mkdir(exist_ok=True)
    spec = ModelSpec(Source(str(path), lora=lora), {"name": "transformers"} | options)
    source = OpenSource(spec.source, root, Downloads(root), Activity(), outputs)
    return find_kind_files(spec, source, root, Downloads(root), Activity())


def others(*arguments, **options):
    """The files that came besides those that the kind names, which always come."""
    names = set(found(*arguments, **options).files)
    assert names >= set(NAMED)
    return names - set(NAMED)


def test_all_but_weights_training_state_code_and_secrets(tmp_path):
    folder = model(tmp_path / "m", *NEW, *TRAINING, *NEVER)
    (folder / "ema").write_bytes(weights())
    assert others(tmp_path, "m") == set(NEW)
    assert others(tmp_path, "m", trust_remote_code=True) == {*NEW, "modeling.py"}


def test_a_pipelines_components_have_weights_but_are_no_other_models(tmp_path):
    parts = ["model_index.json", "unet/config.json", "tokenizer/merges.txt"]
    unwanted = ["unet/diffusion_pytorch_model.bin", "unet/model.onnx", "vae_decoder/model.onnx"]
    folder = model(tmp_path / "m", *parts, *unwanted, "vae_decoder/config.json")
    (folder / "model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    (folder / "unet/diffusion_pytorch_model.safetensors").write_bytes(weights())
    write(tmp_path / "shared", ["config.json", "diffusion_pytorch_model.safetensors"])
    (folder / "vae").symlink_to(tmp_path / "shared")
    assert others(tmp_path, "m") == {*parts, "vae/config.json"}


@pytest.mark.parametrize(
    ("folder", "project", "marker"),
    [
        ("p", "p", []),
        ("m", "m/project", []),
        ("Downloads", "p", []),
        ("home", "p", []),
        ("r", "p", ["setup.py"]),
    ],
)
def test_nothing_more_from_a_folder_that_a_model_merely_lies_in(
    tmp_path, monkeypatch, folder, project, marker
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    path = model(tmp_path / folder, *NEW, *marker)
    assert others(tmp_path / project, path) == set()
    assert others(tmp_path / project, path / "model.safetensors") == set()


def test_only_settings_and_the_licence_from_beside_a_single_file(tmp_path):
    model(tmp_path / "stuff", *NEW, *NEVER, "secret_config.json")
    assert others(tmp_path, "stuff/model.safetensors") == {"new_config.json", "loss_config.json", "LICENSE"}


def test_no_outputs_data_sets_or_large_recordings(tmp_path, monkeypatch):
    monkeypatch.setattr(side_files, "LARGEST", 100)
    monkeypatch.setattr(side_files, "MOST_FILES", 3)
    monkeypatch.setattr(side_files, "FEW_FILES", 1)
    folder = model(tmp_path / "m", "out/report.html", "LICENSE", *(f"many/{index}.txt" for index in range(4)))
    write(folder, ["theirs/r/a.manifest.json", "theirs/report.html", "heavy/a", "heavy/b"])
    write(folder, ["dictionary/sys.dic"])
    large = dict.fromkeys(["train.json", "demo.mp4", "lexicon.fst", "dictionary/sys.dic"], 101)
    for name, size in (large | {"heavy/a": 60, "heavy/b": 60}).items():
        (folder / name).write_text("a" * size)
    assert others(tmp_path, "m", outputs=["m/out"]) == {"LICENSE", "lexicon.fst", "dictionary/sys.dic"}


def test_a_link_brings_no_unrelated_file(tmp_path):
    folder = model(tmp_path / "m", ".env")
    write(tmp_path, [f"blobs/{'a1' * 20}", "first/NOTICE", "diary.txt", "private/a.json"])
    links = {"LICENSE": f"blobs/{'a1' * 20}", "NOTICE": "first/NOTICE", "notes.txt": "diary.txt"}
    for name, target in (links | {"a.txt": "m/.env", "data": "private", "b.txt": "gone"}).items():
        (folder / name).symlink_to(tmp_path / target)
    (folder / "loop").symlink_to("loop")
    assert others(tmp_path, "m") == {"LICENSE", "NOTICE"}


def test_a_new_file_is_a_change_and_a_training_run_is_none(tmp_path):
    folder = model(tmp_path / "m[1]")
    files = found(tmp_path, "m[1]")
    stamps = InputStamps(files.stamps, files.globs)
    write(folder, TRAINING)
    assert not stamps.changed(ProjectFolders(tmp_path))
    write(folder, ["extras/new.json"])
    assert stamps.changed(ProjectFolders(tmp_path))


def test_an_adapter_brings_its_own_files_but_not_its_card_or_settings(tmp_path):
    model(tmp_path / "m", "README.md", "LICENSE", "new_config.json", "tokenizer.model.v3")
    write(
        tmp_path / "a", ["adapter_config.json", "README.md", "new_config.json", "tokenizer.model", *TRAINING]
    )
    (tmp_path / "a/adapter_model.safetensors").write_bytes(weights())
    write(tmp_path / "a", ["LICENSE"])
    origins = found(tmp_path, "m", lora=("a",)).origins
    assert (origins["LICENSE"], origins["LICENSE-adapter"]) == ("m/LICENSE", "a/LICENSE")
    wanted = {"m/README.md", "m/LICENSE", "a/LICENSE", "a/new_config.json", "a/tokenizer.model"}
    assert set(origins.values()) == wanted | {f"m/{name}" for name in NAMED if name != "tokenizer.model"}


def test_object_storage(tmp_path, monkeypatch):
    monkeypatch.setattr(side_files, "LARGEST", 100)
    store = fsspec.filesystem("memory")
    top = f"/{tmp_path.name}"
    store.pipe({f"{top}/{name}": b"{}" for name in ("config.json", *NEW, *TRAINING, *NEVER[-14:])})
    store.pipe({f"{top}/model.safetensors": weights(), f"{top}/train.json": bytes(101)})
    assert set(found(tmp_path, f"memory:/{top}").files) == {"config.json", *NEW}
    beside = found(tmp_path, f"memory:/{top}/model.safetensors").files
    assert set(beside) == {"config.json", "new_config.json", "loss_config.json", "LICENSE"}
    store.rm(top, recursive=True)


def test_the_card_of_another_model_does_not_come_with_its_tokenizer(tmp_path):
    model(tmp_path / "run/checkpoint-5")
    for folder in ("run", "base"):
        write(tmp_path / folder, ["README.md", "tokenizer.json"])
    assert others(tmp_path, "run/checkpoint-5", files=["base"]) == {"tokenizer.json"}
    assert others(tmp_path, "run/checkpoint-5", files=["run"]) == {"tokenizer.json", "README.md"}
