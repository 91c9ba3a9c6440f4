"""Checkpoints: those of earlier releases, damaged ones, and those of the authors."""

import dataclasses
import json
import os
import pickle
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import yaml

import flyte_jax as fj
import hrm
from flyte_jax._files import atomic
from flyte_jax.internal import named_leaves
from hrm import data
from hrm.checkpoints import array_store, checkpoint
from hrm.checkpoints.manifest import write as write_manifest
from tests.hrm_tests import oracle
from tests.hrm_tests.models import CONFIG, by_name, command, random_weights, refusal

pytestmark = pytest.mark.unoptimised

# Never write these again: they stand for the checkpoints that users have.
VERSION_1 = Path(__file__).parent / "checkpoint_v1"
VERSION_2 = Path(__file__).parent / "checkpoint_v2"
QUICK = Path(__file__).parent / "checkpoint_v2_quick"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "latest" / "3"))


def test_version_1_opens_and_can_resume():
    saved = hrm.load_checkpoint(VERSION_1)
    assert (saved.step, saved.config.hidden_size, saved.description.task) == (3, 2, "sudoku")
    assert saved.params["lm_head"]["weight"].format == fj.flyte24
    _, logits, _ = oracle.segment(by_name(saved.params), saved.config, np.ones((1, 16), int), [0])
    chex.assert_trees_all_close(
        logits[0, 0, :3], np.array([0.739574, 0.074723, 0.541319]), atol=1e-5
    )
    state = checkpoint.read_state(VERSION_1, saved)
    assert state.step == state.optimizer.step == 3
    assert state.carry.steps.tolist() == [3, 3]
    assert (saved.config.architecture, saved.fingerprints) == ("hrm", {})


def test_version_2_opens():
    """It is the model of version 1, written again with a fingerprint."""
    old, new = map(checkpoint.read, (VERSION_1, VERSION_2))
    chex.assert_trees_all_equal(new.params, old.params)
    assert (new.config, new.recipe, new.description) == (old.config, old.recipe, old.description)
    assert (new.step, new.fingerprints) == (3, {"train": "0123456789abcdef" * 4})


def test_a_run_of_the_preset_quick_opens_and_can_resume():
    saved = checkpoint.read(QUICK)
    assert (saved.config.architecture, saved.config.position_tables) == ("trm", "sudoku")
    assert (saved.recipe.muon_lr, saved.step) == (0.02, 2)
    stored = dict(named_leaves(checkpoint.read_state(QUICK, saved).optimizer))
    assert sum(".trace.L_level." in name and x.any() for name, x in stored.items()) == 4


def test_position_tables_of_a_task_that_is_not_installed_are_no_damage(tmp_path):
    fields = json.loads((QUICK / "checkpoint.json").read_text())
    del fields["manifest_checksum"]
    fields["config"]["position_tables"] = "absent"
    write_manifest(tmp_path, fields)
    with pytest.raises(ValueError, match=r"^There is no task 'absent'.*hrm_task_absent\.py"):
        hrm.load_checkpoint(tmp_path)


def test_version_1_opens_as_it_was_written_under_a_path_with_brackets(copy):
    """There, Orbax left out the index of all processes' files."""
    shutil.rmtree(copy / "params" / "d")
    (copy / "params" / "manifest.ocdbt").unlink()
    manifest = json.loads((copy / "checkpoint.json").read_text())
    sums = manifest["checksums"]["params"]
    manifest["checksums"]["params"] = {n: sums[n] for n in sums if (copy / "params" / n).exists()}
    (copy / "checkpoint.json").write_text(json.dumps(manifest))
    chex.assert_trees_all_equal(checkpoint.read(copy).params, checkpoint.read(VERSION_1).params)


@pytest.mark.parametrize("name", ["lr[3e-3]", "a**b?", "50%20 #1", "x.__lock", "up/../é\\"])
def test_any_folder_can_hold_a_checkpoint(name, tmp_path):
    (tmp_path / "up").mkdir()
    saved = checkpoint.read(VERSION_1)
    checkpoint.write(tmp_path / name / "best", saved)
    chex.assert_trees_all_equal(hrm.load_checkpoint(tmp_path / name).params, saved.params)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["config"].update(L_cycles=2),
        lambda m: m["recipe"].update(lr=1),
        lambda m: m.update(step=4),
        lambda m: m.update(fingerprints={}),
        lambda m: m.update(format_version=1),
        lambda m: m.pop("manifest_checksum"),
    ],
)
def test_an_edited_manifest_is_refused(edit, tmp_path):
    manifest = json.loads((VERSION_2 / "checkpoint.json").read_text())
    edit(manifest)
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"checkpoint.json (has been changed|lacks 'manifest_c)"):
        hrm.load_checkpoint(tmp_path)


def test_a_manifest_may_be_formatted_anew(tmp_path):
    manifest = json.loads((VERSION_2 / "checkpoint.json").read_text())
    manifest["config"]["expansion"] = 4  # As jq writes 4.0.
    text = json.dumps(manifest, indent="\t", sort_keys=True)
    (tmp_path / "checkpoint.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert checkpoint.read_header(tmp_path) == checkpoint.read_header(VERSION_2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda m: m.update(format_version=3),
            "version 3, but this release reads versions 1 and 2",
        ),
        (lambda m: m.pop("config"), "damaged: checkpoint.json lacks 'config'"),
        (lambda m: m["config"].update(hidden_size=4), r"H_init is float32\[2\].*float32\[4\]"),
        (lambda m: m.update(weight_format="flyte16"), r"\.lo is int8.*absent"),
        (lambda m: m["checksums"]["params"].update(lost=0), "params/lost is missing"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(copy, edit, message):
    manifest = json.loads((copy / "checkpoint.json").read_text())
    edit(manifest)
    (copy / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        hrm.load_checkpoint(copy)


def test_lost_files_are_reported(copy, tmp_path):
    for file in copy.glob("params/**/d/*"):
        file.write_bytes(file.read_bytes()[:10])
    (puzzle := tmp_path / "puzzle.txt").write_text("1.3..4.22.4..3.1")
    assert f"{copy} is damaged" in refusal("solve", f"--checkpoint={copy.parent}", puzzle)
    assert "holds no checkpoint" in refusal("solve", f"--checkpoint={copy / 'params'}")
    assert "is not a folder" in refusal("solve", f"--checkpoint={tmp_path / 'absent'}")


@pytest.mark.parametrize(
    ("owner", "name", "step"),
    [(atomic, "write_text", 3), (os, "fsync", 3), (Path, "rename", 3), (shutil, "rmtree", 4)],
)
def test_a_save_that_is_cut_short_leaves_a_whole_checkpoint(copy, owner, name, step):
    latest, saved = copy.parent, checkpoint.read(copy)
    original = getattr(owner, name)

    def cut(*args, **options):
        if options:  # Temporary folders are removed with options, and the older checkpoint without.
            return original(*args, **options)
        raise OSError("cut")

    with mock.patch.object(owner, name, cut), pytest.raises(OSError, match="cut"):
        checkpoint.write(latest, dataclasses.replace(saved, step=4))
    assert hrm.load_checkpoint(latest).step == step
    checkpoint.write(latest, dataclasses.replace(saved, step=5))
    assert os.listdir(latest) == ["5"]
    chex.assert_trees_all_equal(hrm.load_checkpoint(latest).params, saved.params)


@pytest.mark.parametrize("fault", [lambda x: x[:1], np.zeros_like], ids=["shapes", "values"])
def test_a_save_that_does_not_read_back_keeps_the_older_checkpoint(copy, fault, monkeypatch):
    saved, write = checkpoint.read(copy), array_store.write
    monkeypatch.setattr(array_store, "write", lambda to, x: write(to, jax.tree.map(fault, x)))
    with pytest.raises(OSError, match=r"Could not write .* reads? back"):
        checkpoint.write(copy.parent, dataclasses.replace(saved, step=4))
    assert os.listdir(copy.parent) == ["3"]


@pytest.fixture
def authors(tmp_path):
    """Weights as the authors save them, with their config beside where the file will be."""
    ours = {"seq_len", "vocab_size", "num_puzzle_identifiers", "loss_type", "H_dtype", "L_dtype"}
    ours |= {"architecture"}
    arch = {name: value for name, value in vars(CONFIG).items() if name not in ours}
    arch |= {"name": "hrm", "loss": {"name": "head", "loss_type": CONFIG.loss_type}}
    (tmp_path / "all_config.yaml").write_text(yaml.safe_dump({"arch": arch, "lr": 1e-4}))
    weights = random_weights(CONFIG)
    weights["H_init"] = weights["H_init"].astype(jnp.bfloat16)
    return {f"_orig_mod.model.inner.{name}": array for name, array in weights.items()}


def importing(folder, *flags):
    return "import", f"--input={folder / 'step_1'}", f"--out={folder / 'out'}", *flags


def assert_imported(folder, authors):
    saved = hrm.load_checkpoint(folder / "out")
    assert saved.config == CONFIG
    expected = {name.split("inner.")[1]: np.float32(x) for name, x in authors.items()}
    chex.assert_trees_all_close(by_name(saved.params), expected, rtol=2**-16)
    return saved


def test_import_reads_safetensors(authors, tmp_path):
    safetensors.numpy.save_file(authors, tmp_path / "step_1")
    assert "give --seq_len" in refusal(*importing(tmp_path))
    command(*importing(tmp_path, "--seq_len=16"))
    saved = assert_imported(tmp_path, authors)
    assert saved.params["lm_head"]["weight"].format == fj.flyte24
    assert "already has files" in refusal(*importing(tmp_path, "--seq_len=16"))
    nine = dataclasses.replace(hrm.load_checkpoint(VERSION_1).description, seq_len=81)
    with pytest.raises(ValueError, match="seq_len 16, but this dataset has 81"):
        saved.check_reads(nine)


def test_import_reads_a_config_as_its_authors_write_it(authors, tmp_path):
    safetensors.numpy.save_file(authors, tmp_path / "step_1")
    path = tmp_path / "all_config.yaml"
    arch = yaml.safe_load(path.read_text())["arch"]
    del arch["rms_norm_eps"], arch["rope_theta"], arch["puzzle_emb_ndim"]
    typed = "rms_norm_eps: 1e-5\nrope_theta: 1e4\npuzzle_emb_ndim: ${.hidden_size}\nmlp_t: "
    path.write_text(yaml.safe_dump(arch) + typed + "True")
    assert "mlp_t=True" in refusal(*importing(tmp_path, "--seq_len=16"))
    path.write_text(yaml.safe_dump(arch) + typed + "False")
    command(*importing(tmp_path, "--seq_len=16"))
    assert_imported(tmp_path, authors)


def test_an_import_that_fails_to_write_can_run_again(authors, tmp_path):
    safetensors.numpy.save_file(authors, tmp_path / "step_1")
    with mock.patch.object(array_store, "write", side_effect=OSError("No space left")):
        assert "No space left" in refusal(*importing(tmp_path, "--seq_len=16"))
    command(*importing(tmp_path, "--seq_len=16"))
    assert_imported(tmp_path, authors)


def test_import_reads_npz_and_checks_the_dataset(authors, tmp_path):
    with (tmp_path / "step_1").open("wb") as file:
        np.savez(file, **{name: np.float32(x) for name, x in authors.items()})
    for kind in "sudoku4", "sudoku9":
        data.build(tmp_path / kind, generate=kind, count=1, valid_count=1, test_count=1)
    assert "but the dataset has 11" in refusal(*importing(tmp_path, f"--data={tmp_path}/sudoku9"))
    command(*importing(tmp_path, f"--data={tmp_path}/sudoku4", "--weight_format=float32"))
    assert assert_imported(tmp_path, authors).description.task == "sudoku"


def test_import_reads_pytorch_files(authors, tmp_path):
    torch = pytest.importorskip("torch", "2.6")
    tensors = {name: torch.from_numpy(np.float32(x)) for name, x in authors.items()}
    torch.save(tensors, tmp_path / "step_1")
    command(*importing(tmp_path, "--seq_len=16"))
    assert_imported(tmp_path, authors)


def test_pickles_go_only_to_a_safe_torch_with_weights_only(authors, tmp_path, monkeypatch):
    (tmp_path / "step_1").write_bytes(pickle.dumps({"weights": [1.0]}))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "torch is not installed" in refusal(*importing(tmp_path))

    load = mock.Mock(side_effect=pickle.UnpicklingError)
    for version, message in ("2.5.1", "Upgrade to 2.6"), ("2.10.0+cpu", "dictionary of tensors"):
        torch = types.SimpleNamespace(__version__=version, load=load)
        monkeypatch.setitem(sys.modules, "torch", torch)
        assert message in refusal(*importing(tmp_path))
    load.assert_called_once_with(tmp_path / "step_1", map_location="cpu", weights_only=True)


def test_import_refuses_what_is_not_weights(authors, tmp_path):
    path = tmp_path / "step_1"
    with path.open("wb") as file:
        np.savez(file, weights=np.array([{}], object))
    assert "Object arrays cannot be loaded" in refusal(*importing(tmp_path))
    for contents, message in {
        safetensors.numpy.save(authors)[:-9]: "Cannot read",
        b"version https://git-lfs.github.com/spec/v1": "git lfs pull",
        b"": "is not a safetensors, npz or PyTorch file",
    }.items():
        path.write_bytes(contents)
        assert message in refusal(*importing(tmp_path))
    safetensors.numpy.save_file(authors, path)
    for contents, message in {
        "arch: !!python/name:os.getcwd": "not plain YAML",
        "version https://git-lfs.github.com/spec/v1": "git lfs pull",
        "#" * 2**21: "over the limit of 1 MiB",
        "seq_len: 16\nrms_norm_eps: small": "lacks num_heads, H_cycles",
    }.items():
        (tmp_path / "all_config.yaml").write_text(contents)
        assert message in refusal(*importing(tmp_path))
    assert not (tmp_path / "out").exists()
