import errno
import io
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from blake3 import blake3

from tests.checkpoint_files import messages
from weightsmith.checkpoints.writers import file as write_file
from weightsmith.cli.main import main
from weightsmith.engine.activity import Activity
from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError
from weightsmith.formats.torch.format import TorchFormat
from weightsmith.progress import listening

STATE = {"fc.weight": torch.linspace(-1, 1, 12).view(3, 4), "aux.bias": torch.tensor([1e6, 0.0])}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"state_dict": STATE, "epoch": 3}, "last.ckpt")
    return tmp_path


def run(source, destination, *settings, **options):
    return convert(source, Path(destination), settings, **options)


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(message, *arguments):
    before = contents()
    with pytest.raises(WeightsmithError, match=message):
        run(*arguments)
    assert contents() == before


@pytest.mark.parametrize(
    "name", ["a.pt", "A.PTH", ".hidden.bin", "模 型.ckpt", "a.safetensors", "a.sparse.safetensors"]
)
def test_the_format_follows_the_suffix_and_converts_back(name):
    done = run("last.ckpt", name)
    assert sorted(os.listdir()) == sorted(["last.ckpt", name])
    assert (done.size, done.source_size) == (os.path.getsize(name), os.path.getsize("last.ckpt"))
    assert Path(name).read_bytes().startswith(b"PK") != name.endswith("safetensors")
    run(name, "back.pt")
    torch.testing.assert_close(dict(torch.load("back.pt")), STATE, rtol=0, atol=0)


def test_keys_are_the_artifacts_and_the_sources():
    settings = [
        "dtype=half",
        "source.strip_prefix=fc",
        "envelope={weights:model,copy:[epoch]}",
        "format=torch",
    ]
    run("last.ckpt", "new/folder/a.weights", *settings)
    expected = {"model": {"weight": STATE["fc.weight"].half()}, "epoch": 3}
    torch.testing.assert_close(torch.load("new/folder/a.weights"), expected, rtol=0, atol=0)


def test_shards_stand_beside_their_index_and_are_guarded_as_sources():
    done = run("last.ckpt", "hf/model.safetensors", "shard_size=10")
    assert done.path == Path("hf/model.safetensors.index.json")
    assert list(safetensors.torch.load_file("hf/model-00002-of-00002.safetensors")) == ["aux.bias"]
    assert_refused("overwrite the source", "hf", "hf/model-00002-of-00002.safetensors")
    assert_refused("overwrite the source", "hf", "hf/model.safetensors", "shard_size=10")
    assert_refused("overwrite the source", "hf", "hf", "format=bins")


def test_a_manifest_is_written_when_asked_for_and_then_kept_true(folder):
    run(str(folder / "last.ckpt"), folder / "a.pt", "dtype=float16", "drop=aux.*", manifest=True)
    text = Path("a.pt.manifest.json").read_text()
    manifest = json.loads(text)
    assert str(folder) not in text
    assert manifest["dropped"] == {"tensors": ["aux.bias"], "entries": ["epoch"]}
    assert manifest["details"]["cast"]["error"] > 0 and manifest["checks"]["read_back"] == {"tensors": 1}
    run("last.ckpt", "a.pt")
    data = Path("a.pt").read_bytes()
    files = json.loads(Path("a.pt.manifest.json").read_text())["files"]
    assert files == [{"path": "a.pt", "size": len(data), "blake3": blake3(data).hexdigest()}]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_source_is_never_overwritten(link):
    link("last.ckpt", "link.pt")
    for pair in (("last.ckpt", "./last.ckpt"), ("last.ckpt", "link.pt"), ("link.pt", "last.ckpt")):
        assert_refused("overwrite the source", *pair)


def test_what_a_whole_modules_loader_will_miss_is_said():
    torch.save({"model": torch.nn.Linear(2, 2), "ema": None}, "yolo.pt")
    assert "wants the module back" in messages(run("yolo.pt", "a.pt"))[0]


def test_a_download_does_not_outlast_the_command(folder):
    run((folder / "last.ckpt").as_uri(), "a.pt")
    assert sorted(os.listdir()) == ["a.pt", "last.ckpt"]
    assert list(torch.load("a.pt")) == list(STATE)


def test_a_mask_is_a_source_too():
    torch.save({"fc.weight": torch.ones(3, 4)}, "mask.pt")
    assert_refused("overwrite the source mask.pt", "last.ckpt", "mask.pt", "source.mask.path=mask.pt")


def test_in_a_folder_only_the_earlier_result_is_replaced():
    run("last.ckpt", "dump", "format=bins")
    run("last.ckpt", "dump", "format=bins", "dtype=bfloat16")
    assert os.path.getsize("dump/fc.bin") == 24
    Path("dump/notes.txt").write_text("mine")
    run("last.ckpt", "dump", "format=bins", "drop=aux.*")
    assert sorted(os.listdir("dump")) == ["fc.bin", "index.json", "notes.txt"]
    assert os.path.getsize("dump/fc.bin") == 48
    Path("dump/aux-.bias.bin").write_text("mine")
    assert_refused("dump/aux-.bias.bin is in the way", "last.ckpt", "dump", "format=bins")
    assert_refused("dump is a folder", "last.ckpt", "dump", "format=torch")
    assert_refused("this format writes a folder", "last.ckpt", "dump/notes.txt", "format=bins")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lsat.ckpt", "a.pt"], "lsat.ckpt does not exist. Did you mean 'last.ckpt'"),
        (["last.ckpt", "a.npz"], "does not tell the format"),
        (["last.ckpt", "."], "is a folder"),
        (["last.ckpt", "a.foo"], "format= with one of torch, safetensors, sparse, m2m, bins"),
        (["last.ckpt", "last.ckpt/a.pt"], "was not written"),
        (["last.ckpt", "a.onnx"], "convert runs no model"),
        (["last.ckpt", "a.gguf"], "convert runs no model"),
        (["last.ckpt", "a", "format=native"], "convert runs no model"),
        (["last.ckpt", "a.pt", "model._target_=a.B"], "convert runs no model"),
        (["last.ckpt", "a.pt", "check.tolerance=0.1"], "convert runs no model"),
        (["last.ckpt", "a.pt", "float16"], "write KEY=VALUE"),
        (["last.ckpt", "a.pt", "dtpye=float16"], "^dtpye: unknown key. Did you mean 'dtype'"),
        (["last.ckpt", "a.pt", "source.wieghts=a"], "^source.wieghts: unknown key"),
        (["last.ckpt", "a.pt", "source.path=b.pt"], "first two arguments"),
        (["last.ckpt", "a.pt", "file=b.pt"], "first two arguments"),
        (["last.ckpt", "a.pt", "source.sha256=" + "a" * 64], "has the SHA-256"),
        (["last.ckpt", "a.pt", "dtype=float16"], "'aux.bias' holds 1e.06, which overflows"),
        (["last.ckpt", "a.pt", "check.max_size=10"], "a.pt was not written.*max_size"),
    ],
)
def test_a_mistake_is_named_and_the_old_file_survives(arguments, message):
    Path("a.pt").write_text("earlier")
    assert_refused(message, *arguments)


def test_a_full_disk_is_named_and_the_old_file_survives(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("a.pt").write_text("earlier")
    monkeypatch.setattr(write_file.PreallocatedFile, "write", fail)
    assert_refused("a.pt was not written: No space left", "last.ckpt", "a.pt")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_staged_file(monkeypatch, request, number):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    monkeypatch.setattr(TorchFormat, "check", lambda *_: signal.raise_signal(number))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["convert", "last.ckpt", "a.pt"]))
    assert (stopped.value.code, os.listdir()) == (128 + number, ["last.ckpt"])


def test_a_source_that_changes_meanwhile_is_not_published(monkeypatch):
    monkeypatch.setattr(TorchFormat, "check", lambda *_: os.utime("last.ckpt") or {})
    assert_refused("the source changed", "last.ckpt", "a.pt")


def test_the_shards_of_an_earlier_result_go_and_other_files_stay():
    run("last.ckpt", "hf/model.safetensors", "shard_size=10")
    index = Path("hf/model.safetensors.index.json")
    listed = json.loads(index.read_text())
    listed["weight_map"]["other"] = "base.safetensors"
    index.write_text(json.dumps(listed))
    strangers = ["base.safetensors", "model-00001-of-00009.safetensors"]
    for name in strangers:
        Path("hf", name).touch()
    run("last.ckpt", "hf/model.safetensors", "shard_size=1GB")
    assert {*os.listdir("hf")} == {*strangers, index.name, "model-00001-of-00001.safetensors"}


def test_an_old_shard_that_is_the_source_stays():
    run("last.ckpt", "model.safetensors", "shard_size=1GB")
    before = Path("model-00001-of-00001.safetensors").read_bytes()
    run("model-00001-of-00001.safetensors", "model.safetensors", "shard_size=10")
    assert Path("model-00001-of-00001.safetensors").read_bytes() == before


def test_a_single_file_and_shards_of_one_name_replace_each_other():
    run("last.ckpt", "hf/model.safetensors")
    run("last.ckpt", "hf/model.safetensors", "shard_size=1GB")
    assert sorted(os.listdir("hf")) == ["model-00001-of-00001.safetensors", "model.safetensors.index.json"]
    assert_refused("a loader would open the source", "hf", "hf/model.safetensors")
    run("last.ckpt", "hf/model.safetensors")
    assert os.listdir("hf") == ["model.safetensors"]


@pytest.mark.parametrize("settings", [[], ["shard_size=10"]])
@pytest.mark.parametrize(
    ("older", "new"),
    [("model", "pytorch_model"), ("model.fp16", "pytorch_model.fp16"), ("adapter_model", "adapter_model")],
)
def test_a_file_of_another_name_that_a_loader_prefers_goes_only_by_force(older, new, settings):
    run("last.ckpt", f"hf/{older}.safetensors", *settings)
    assert_refused(f"would open the older hf/{older}.safetensors", "last.ckpt", f"hf/{new}.bin")
    run("last.ckpt", f"hf/{new}.bin", force=True)
    assert os.listdir("hf") == [f"{new}.bin"]


OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"params": [0]}]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": STATE, "opt": OPTIMIZER}, "holds training state"),
        (OPTIMIZER, "holds training state"),
        ({"model": STATE, "epoch": 7}, "would be lost: model, epoch"),
        ({**STATE, "step": 7}, "would be lost: step"),
        ({"params": STATE, "params_ema": STATE}, "params_ema"),
        ({**STATE, "optimizer.0.exp_avg": torch.ones(2)}, "optimizer.0.exp_avg"),
        (torch.nn.Linear(2, 2), "not a plain file of weights"),
        ({"losses": [0.5, 0.25]}, "not a plain file of weights"),
    ],
)
def test_more_than_weights_is_replaced_only_by_force(content, message):
    torch.save(content, "epoch_2.pt")
    assert_refused(f"epoch_2.pt .*{message}.*--force", "last.ckpt", "epoch_2.pt")
    assert main(["convert", "last.ckpt", "epoch_2.pt", "--force"]) == 0
    assert list(torch.load("epoch_2.pt")) == list(STATE)


def test_a_manifest_does_not_vouch_for_a_file_that_took_the_name_later():
    run("last.ckpt", "a.pt", manifest=True)
    torch.save({"model": STATE, "opt": OPTIMIZER}, "a.pt")
    assert_refused("holds training state", "last.ckpt", "a.pt")


@pytest.mark.parametrize(
    "settings",
    [["format=torch"], ["format=sparse"], ["format=torch", "envelope={weights:model,copy:[epoch]}"]],
)
def test_a_command_can_be_run_again_after_more_training(settings):
    Path("out").touch()
    run("last.ckpt", "out", *settings)
    before = Path("out").read_bytes()
    torch.save({"state_dict": {name: 2 * tensor for name, tensor in STATE.items()}, "epoch": 4}, "last.ckpt")
    run("last.ckpt", "out", *settings)
    assert Path("out").read_bytes() != before


def test_files_that_were_not_named_are_not_replaced():
    Path("a.pt.manifest.json").write_text("mine")
    with pytest.raises(WeightsmithError, match=r"a\.pt\.manifest\.json is in the way"):
        run("last.ckpt", "a.pt", manifest=True)
    Path("b-00001-of-00001.safetensors").write_text("mine")
    assert_refused("of-00001.safetensors is in the way", "last.ckpt", "b.safetensors", "shard_size=1GB")


def test_a_key_of_the_source_without_its_prefix():
    assert_refused("Write source.weights", "last.ckpt", "a.pt", "weights=state_dict")


ONES = torch.ones(3, 4)
SOFT = {"fc.weight": ONES, "fc.mask_weight": -ONES, "fc.init_weight": ONES * 2}


@pytest.mark.parametrize(
    ("tree", "note", "remedy"),
    [
        ({"model": STATE, "mask": {"fc-weight": 0 * ONES}}, "masks at 'mask'", ["source.mask.key=mask"]),
        ({**STATE, "masks": {"fc.weight": 0 * ONES}}, "masks at 'masks'", ["source.mask.key=masks"]),
        (SOFT, "soft masks", ["source.mask={soft:mask_weight,initial_value:0}"]),
        (
            {"model": STATE, "ema": {"decay": 0.9, "shadow_params": [ONES]}},
            "at 'ema/shadow_params'",
            ["source.weights=ema/shadow_params"],
        ),
    ],
)
def test_what_was_passed_over_is_said(tree, note, remedy, capsys):
    torch.save(tree, "in.pt")
    (said,) = messages(run("in.pt", "a.pt", "check.accept=[masks-not-applied]"))
    assert note in said
    assert messages(run("in.pt", "a.pt", *remedy)) == []
    main(["inspect", "in.pt", "--json"])
    (inspected,) = json.loads(capsys.readouterr().out)["weights"][0]["notes"]
    assert note in inspected


def test_a_rule_that_renames_nothing_is_said():
    rules = "[{pattern:fc,to:head},{pattern:head,to:top},{pattern:fc,to:x}]"
    assert messages(run("last.ckpt", "a.pt", f"source.rename={rules}")) == [
        "source.rename: 'fc' matches no name, and so changes nothing."
    ]


def test_a_checkpoints_names_cannot_drive_the_terminal(capsys):
    torch.save({**STATE, "a\x1b[2J\n._extra_state": 1}, "in.pt")
    assert main(["convert", "in.pt", "a.safetensors"]) == 2
    assert "can't hold a\\x1b[2J\\n._extra_state" in capsys.readouterr().err
    assert main(["convert", "in.pt", "a.safetensors", "check.accept=[state-left-out]"]) == 0
    assert "can't hold a\\x1b[2J\\n._extra_state" in capsys.readouterr().out


@pytest.mark.parametrize("manifest", [False, True])
def test_progress_follows_the_bytes(monkeypatch, manifest):
    monkeypatch.setattr("weightsmith.progress.REPORT_SECONDS", 0)
    activity, seen = Activity(), []
    with listening(lambda share: seen.append((activity.stage, share and share.fraction))):
        run("last.ckpt", "a.pt", "drop=aux.*", manifest=manifest, activity=activity)
    assert seen[:4] == [("writing", 1), ("writing", None), ("checking", 1), ("checking", None)]


def test_a_terminal_gets_a_bar_while_work_is_long(monkeypatch):
    drawn, write = threading.Event(), TorchFormat.write_weights

    class Screen(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "writing" in text:
                drawn.set()
            return super().write(text)

    def slow(*arguments):
        drawn.wait(60)
        return write(*arguments)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Screen())
    monkeypatch.setattr(TorchFormat, "write_weights", slow)
    assert main(["convert", "last.ckpt", "a.pt"]) == 0
    assert drawn.is_set()


@pytest.mark.parametrize(("link", "message"), [(os.symlink, "a link or a special"), (os.link, "a hard link")])
def test_a_format_that_links_instead_of_writing_is_refused(folder, monkeypatch, link, message):
    run("last.ckpt", "good.pt")
    monkeypatch.setattr(TorchFormat, "write", lambda self, materials, path: link(folder / "good.pt", path))
    assert_refused(f"a.pt was not written: .*{message}", "last.ckpt", "a.pt")


@pytest.mark.parametrize("settings", [["format=torch"], ["format=bins"]])
def test_a_copied_manifest_gives_no_right_to_the_original(settings):
    run("last.ckpt", "v1", *settings, manifest=True)
    (shutil.copytree if Path("v1").is_dir() else shutil.copy)("v1", "v2")
    shutil.copy("v1.manifest.json", "v2.manifest.json")
    before = {name: data for name, data in contents().items() if name.startswith("v1")}
    run("last.ckpt", "v2", *settings, "drop=aux.*")
    assert before.items() <= contents().items()
    assert json.loads(Path("v2.manifest.json").read_text())["options"]["file"] == "v2"


@pytest.mark.parametrize(
    "arguments",
    [["pytorch_model.fp16.bin"], ["model.fp16.safetensors"], ["model.fp16.safetensors", "shard_size=1GB"]],
)
def test_the_shards_of_a_variant_do_not_outlive_their_successor(arguments):
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    BertModel(config).save_pretrained("hf", variant="fp16", max_shard_size="20KB")
    old = set(os.listdir("hf")) - {"config.json"}
    assert "model.safetensors.index.fp16.json" in old
    name, *settings = arguments
    if name.endswith(".bin"):
        assert_refused("would open the older", "last.ckpt", f"hf/{name}")
    run("last.ckpt", f"hf/{name}", *settings, force=name.endswith(".bin"))
    assert old.isdisjoint(os.listdir("hf")) and Path("hf/config.json").exists()


def test_a_program_is_replaced_only_by_force():
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save("script.pt")
    assert_refused("script.pt is a torchscript file.*--force", "last.ckpt", "script.pt")


def test_a_failure_is_refused_with_the_argument_that_accepts_it(capsys):
    torch.save(STATE | {"fc.bias": torch.ones(0)}, "hollow.pt")
    with pytest.raises(WeightsmithError, match=r"(?s)empty-tensors: .*'check.accept=\[empty-tensors\]'$"):
        run("hollow.pt", "out.safetensors")
    assert not Path("out.safetensors").exists()

    assert main(["convert", "hollow.pt", "out.safetensors", "check.accept=[empty-tensors]"]) == 0
    line, finding = capsys.readouterr().out.splitlines()
    assert "accepted failure empty-tensors" in line and "checked" not in line
    assert finding.startswith("accepted failure: empty-tensors: ")
