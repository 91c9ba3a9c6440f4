"""Weights that leave a run or come from elsewhere: `export`, `save_checkpoint`, `solve --trace`."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
import yaml

import hrm
from hrm import data, upgrade
from hrm.checkpoints import array_store, checkpoint
from tests.hrm_tests import oracle
from tests.hrm_tests.models import CONFIG, by_name, command, config, random_weights, refusal

pytestmark = pytest.mark.unoptimised

EXPORT_V1 = Path(__file__).parent / "export_v1"
PUZZLES = "1.3..4.22.4..3.1", "4...............", "....2..........3", ".1.2..........4."


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def params():
    return hrm.from_state_dict(random_weights(CONFIG), CONFIG)


def export_and_import(run):
    command("export", f"--checkpoint={run}", "--out=out/model.safetensors")
    command("import", "--input=out/model.safetensors", "--out=back")
    before, after = hrm.load_checkpoint(run), hrm.load_checkpoint("back")
    assert (after.config, after.description) == (before.config, before.description)
    # The first states are exported in their level's type, which is the only one that is read.
    first = {f"{x}_init": before.params[f"{x}_init"].astype(before.config.dtype(x)) for x in "HL"}
    first = {name: np.float32(state) for name, state in first.items()}
    chex.assert_trees_all_equal(after.params, before.params | first)
    return yaml.safe_load(Path("out/all_config.yaml").read_bytes())


def test_a_run_comes_back_from_its_export_bit_for_bit(unbroken, capsys):
    settings = export_and_import(unbroken)
    lacking = "lacks average_decay=0.5, weight_format=flyte24, augment=True. That matters only"
    assert lacking in (shown := capsys.readouterr().out)
    assert "lacks forward_dtype=float32, so it will not run this same model" in shown
    assert (settings["global_batch_size"], settings["epochs"], settings["lr"]) == (8, 2, 1e-2)
    weights = by_name(hrm.load_checkpoint(unbroken).params)
    expected = {f"_orig_mod.model.inner.{name}": x for name, x in weights.items()}
    chex.assert_trees_all_equal(safetensors.numpy.load_file("out/model.safetensors"), expected)


def test_options_that_the_authors_lack_are_named_and_kept_apart(params, capsys):
    hrm.save_checkpoint("run", params, config(H_dtype="bfloat16", remat=True))
    arch = export_and_import("run")["arch"]
    assert "lacks H_dtype=bfloat16, forward_dtype=float32, so it" in (
        shown := capsys.readouterr().out
    )
    assert "lacks remat=True. That matters only for training" in shown
    assert not arch.keys() & {"H_dtype", "seq_len", "vocab_size", "num_puzzle_identifiers"}
    assert arch["name"] == "hrm.hrm_act_v1@HierarchicalReasoningModel_ACTV1"


def test_the_export_has_the_names_and_shapes_of_the_authors_model(shared):
    with np.load(shared / "hrm/reference.npz") as reference:
        theirs = {k[8:]: reference[k] for k in reference if k.startswith("weights/")}
        model = hrm.Config.from_reference(yaml.safe_load(str(reference["config"])))
    hrm.save_checkpoint("run", hrm.from_state_dict(theirs, model), model)
    command("export", "--checkpoint=run", "--out=m.safetensors")
    expected = {"_orig_mod.model." + name[name.index("inner.") :]: x for name, x in theirs.items()}
    chex.assert_trees_all_equal(safetensors.numpy.load_file("m.safetensors"), expected)


def test_export_replaces_nothing(unbroken):
    argv = "export", f"--checkpoint={unbroken}"
    command(*argv, "--out=a.safetensors")
    command(*argv, "--out=b.safetensors")
    assert "a.safetensors is taken" in refusal(*argv, "--out=a.safetensors")
    Path("all_config.yaml").write_text("arch: {}")
    assert "describes another model" in refusal(*argv, "--out=c.safetensors")
    assert sorted(os.listdir()) == ["a.safetensors", "all_config.yaml", "b.safetensors"]


def test_version_1_of_the_exported_config_opens():
    weights = random_weights(CONFIG)
    safetensors.numpy.save_file(weights, "m")
    command("import", "--input=m", f"--config={EXPORT_V1}/all_config.yaml", "--out=back")
    model = hrm.load_checkpoint("back")
    assert (model.config, model.description.task) == (config(H_dtype="bfloat16"), "sudoku")
    chex.assert_trees_all_equal(by_name(model.params), weights)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version: 1", "format_version: 2", "format version 2, but this release"),
        ("weight_format", "other", "is damaged: it lacks 'weight_format'"),
        ("pad_id: 0", "pad_id: x", "is damaged: pad_id must be"),
    ],
)
def test_a_changed_section_of_ours_is_named(old, new, message):
    safetensors.numpy.save_file(random_weights(CONFIG), "m")
    Path("all_config.yaml").write_text(
        (EXPORT_V1 / "all_config.yaml").read_text().replace(old, new)
    )
    assert message in refusal("import", "--input=m", "--out=back")


def test_saved_weights_score_as_the_run_that_they_are_from(unbroken, dataset, capsys):
    model, scores = hrm.load_checkpoint(unbroken), []
    hrm.save_checkpoint("own", model.params, model.config, model.description)
    for folder in unbroken, "own":
        command("eval", f"--checkpoint={folder}", f"--data={dataset}", "--batch_size=8")
        scores.append(re.findall(r".*accuracy.*", capsys.readouterr().out))
    assert scores[0] == scores[1] != []


def test_a_save_replaces_the_last_only_when_it_is_whole(params, unbroken, monkeypatch):
    trained = hrm.load_checkpoint(unbroken).params
    for weights in trained, params:
        hrm.save_checkpoint("own", weights, CONFIG)

    def write(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(array_store, "write", write)
    with pytest.raises(OSError, match="No space"):
        hrm.save_checkpoint("own", trained, CONFIG)
    assert os.listdir("own/best") == ["1"]
    chex.assert_trees_all_equal(hrm.load_checkpoint("own").params, params)


def test_a_save_refuses_mistakes_and_other_work(params, unbroken, dataset):
    train = data.load(dataset, "train")
    longer = dataclasses.replace(train.description, seq_len=17)
    shutil.copytree(unbroken / "best", "kept/best")
    for arguments, message in [
        (("new", params, config(vocab_size=7)), r"embedding_weight is float32\[6, 8\], but"),
        (("new", {}, CONFIG), "they lack 'lm_head'"),
        (("new", params | {"H_init": params["H_init"] * np.nan}, CONFIG), "H_init is not finite"),
        (("new", params, CONFIG, longer), "seq_len 16, but this dataset has 17"),
        (("new", params, CONFIG, train), "Got a Dataset as the description"),
        ((unbroken, params, CONFIG), "holds a run or other files"),
        (("kept", params, CONFIG), "best checkpoint of a run"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hrm.save_checkpoint(*arguments)
    assert os.listdir() == ["kept"]


def test_solve_asks_for_the_description_of_an_unknown_model(params):
    checkpoint.write(Path("own"), checkpoint.Checkpoint(params, config(seq_len=17)))
    assert "give hrm.save_checkpoint its description" in refusal("solve", "--checkpoint=own")


def test_a_trace_shows_each_segment_up_to_each_puzzles_own_halt(dataset, capsys):
    weights, states, grids, q_halt = random_weights(CONFIG), None, [], []
    tokens = data.encode_sudoku([list(map(int, p.replace(".", "0"))) for p in PUZZLES])
    for _ in range(3):
        states, logits, q = oracle.segment(weights, CONFIG, tokens, [0] * 4, states)
        grids.append(list(map(data.format_grid, data.decode_sudoku(logits.argmax(-1)))))
        q_halt.append(q[:, 0])
    threshold = np.median(np.max(q_halt[:2], axis=0))  # Two puzzles then halt early.
    weights["q_head.bias"] -= np.float32(threshold)
    steps = [1 + [*(q[:2] > threshold), True].index(True) for q in np.transpose(q_halt)]
    assert len(set(steps)) > 1

    description = data.load(dataset, "train").description
    hrm.save_checkpoint("own", hrm.from_state_dict(weights, CONFIG), CONFIG, description)
    Path("p").write_text("\n".join(PUZZLES))
    command("solve", "--checkpoint=own", "--trace", "p")
    pattern = r"# p, line (\d): segment (\d), q_halt (\S+), .*\n((?:.+\n)+)"
    assert re.findall(pattern, capsys.readouterr().out) == [
        (str(p + 1), str(s + 1), f"{q_halt[s][p] - threshold:+.2f}", grids[s][p] + "\n")
        for p in range(4)
        for s in range(steps[p])
    ]


def test_the_first_states_are_exported_in_the_type_of_the_activations(params, capsys):
    model = config(forward_dtype="bfloat16", pos_encodings="none")
    hrm.save_checkpoint("run", jax.device_get(params), model)  # NumPy weights.
    export_and_import("run")
    assert "lacks pos_encodings=none, so it" in capsys.readouterr().out
    types = {
        k: x.dtype.name for k, x in safetensors.numpy.load_file("out/model.safetensors").items()
    }
    assert [k.split(".")[-1] for k in sorted(types) if types[k] == "bfloat16"] == [
        "H_init",
        "L_init",
    ]


def test_an_export_never_replaces_a_file_or_lands_in_its_input(params, monkeypatch):
    hrm.save_checkpoint("run", params, CONFIG)
    assert "is inside the input" in refusal("export", "--checkpoint=run", "--out=run/best/w")
    save = safetensors.numpy.save

    def racing(*args, **kwargs):
        Path("w").write_text("another export")
        return save(*args, **kwargs)

    monkeypatch.setattr(safetensors.numpy, "save", racing)
    assert "exists already" in refusal("export", "--checkpoint=run", "--out=w")
    assert Path("w").read_text() == "another export"


def test_import_refuses_what_would_give_another_model(unbroken, dataset):
    command("export", f"--checkpoint={unbroken}", "--out=w")
    argv, settings = ("import", "--input=w", "--out=back"), Path("all_config.yaml").read_text()
    renamed = shutil.copytree(dataset, "renamed")
    Path(renamed, "identifiers.json").write_text('["another"]')
    assert refusal(*argv, "--data=renamed").count("identifier table") == 2
    Path("all_config.yaml").write_text(settings.replace("  num_heads: 2\n", ""))
    assert "all_config.yaml lacks num_heads, which the weights in w" in refusal(*argv)
    Path("all_config.yaml").write_text(settings)
    arrays = safetensors.numpy.load_file("w")
    arrays["_orig_mod.model.inner.lm_head.weight"] *= np.nan
    safetensors.numpy.save_file(arrays, "w")
    assert "lm_head.weight is not finite. The weights in w" in refusal(*argv)
    assert not Path("back").exists()


def test_a_killed_import_can_run_again(unbroken):
    command("export", f"--checkpoint={unbroken}", "--out=w")
    Path("back/best/.flyte-jax-0-killed/new").mkdir(parents=True)
    Path("back/best/.flyte-jax-0-killed/locked").touch()
    command("import", "--input=w", "--out=back")
    assert hrm.load_checkpoint("back").config == CONFIG


@pytest.mark.parametrize(
    ("cls", "added"), [(hrm.Config, upgrade.CONFIG), (hrm.Recipe, upgrade.RECIPE)]
)
def test_every_field_that_a_stored_config_may_lack_has_a_fixed_value(cls, added, monkeypatch):
    first = json.loads((EXPORT_V1.parent / "checkpoint_v1/checkpoint.json").read_bytes())
    assert {*first[cls.__name__.lower()], *added} == {x.name for x in dataclasses.fields(cls)}
    before = checkpoint.read_header(EXPORT_V1.parent / "checkpoint_v1")
    monkeypatch.setattr(cls.__init__, "__defaults__", (None,) * len(cls.__init__.__defaults__))
    assert checkpoint.read_header(EXPORT_V1.parent / "checkpoint_v1") == before
