"""`data --samples`: ARC's recoloured pairs, and the embedding that a task's symmetries share."""

import json
from pathlib import Path

import chex
import numpy as np
import pytest

import hrm
from hrm import data
from hrm.tasks.arc import canvas
from tests.hrm_tests import models
from tests.hrm_tests.data_tests.arc_samples import (
    on_canvas,
    rows,
    varied,
    vote_with_labels,
    write_folder,
    write_kaggle,
)
from tests.hrm_tests.models import by_name, command, random_batch, random_weights, refusal


def pair(colour):
    """Every input has grey (5), and every output adds red (2)."""
    return {"input": [[5, colour, 0], [0, 0, 0]], "output": [[5, colour], [2, 0], [colour, 0]]}


TASK = {"train": [pair(1), pair(3)], "test": [pair(4)]}
SAMPLES = 20


def build(root, solutions=True):
    paths = {
        "input": write_folder(root / "in", {"a": TASK}),
        "test_input": write_kaggle(root / "held", {"b": TASK}, solutions),
    }
    data.build(root / "out", task="arc", samples=SAMPLES, **paths)
    return root / "out"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("samples"))


def test_a_sample_changes_only_the_offset_and_the_incidental_colours(built):
    examples = [row for row in rows(built, "train") if row[0][0] == "b"]
    assert len(examples) == 8 * SAMPLES * 2
    colours, corners = [], []
    for name, *sides in examples:
        [token] = set(sides[0]) - {0, 1, 2, 7}
        corners.append(divmod(np.argmax(sides[0] >= 2), 30))
        colours.append(token - 2)
        expected = [on_canvas(varied(x, name), *corners[-1]) for x in pair(token - 2).values()]
        np.testing.assert_array_equal(sides, expected)
    assert set(colours) == {1, 3, 4, 6, 7, 8, 9}
    assert (np.reshape(colours, (SAMPLES, 8, 2))[::2] == [1, 3]).all()
    assert 0.2 < corners.count((0, 0)) / len(corners) < 0.4


def test_a_task_has_one_row_and_its_symmetries_vote(built):
    train = data.load(built, "train")
    assert train.description.puzzle_emb_variants == 8
    assert [name[0] for name in train.names] == [*"<" * 8, *"a" * 8, *"b" * 8]
    assert train.names[16:] == ["b", *(f"b|||t{s}|||0123456789" for s in range(1, 8))]
    assert train.description.mean_puzzle_examples == 1
    for name, inputs, _ in rows(built, "test"):
        np.testing.assert_array_equal(canvas.crop(inputs), varied(pair(4)["input"], name))
    assert vote_with_labels(built).scores["pass@1"] == 1


def test_held_out_outputs_do_not_change_the_samples(built, tmp_path):
    blind = build(tmp_path, solutions=False)
    assert data.load(blind, "train").fingerprint == data.load(built, "train").fingerprint


def test_refusals(built, tmp_path):
    arc = "data", f"--out={tmp_path}/x", "--task=arc", f"--input={built.parent}/in"
    assert "Leave out --augment=3" in refusal(*arc, "--samples=2", "--augment=3")
    assert "Lower --samples" in refusal(*arc, "--samples=1000000")
    assert "from 0 up, but got -1" in refusal(*arc, "--samples=-1")
    assert "no effect on the task sudoku" in refusal(*arc[:2], "--generate=sudoku4", "--samples=2")
    with pytest.raises(ValueError, match="multiple of puzzle_emb_variants=4"):
        models.config(num_puzzle_identifiers=6, puzzle_emb_variants=4)


def test_a_description_holds_the_variants_only_if_there_are_some(built):
    fields = vars(data.load(built, "train").description)
    plain = data.Description(**fields | {"puzzle_emb_variants": 1})
    assert "variants" not in plain.to_json()
    assert data.Description.from_json(plain.to_json()) == plain
    with pytest.raises(ValueError, match="must divide num_puzzle_identifiers 24, but is 5"):
        data.Description.from_json(json.dumps(fields | {"puzzle_emb_variants": 5}))


def test_a_step_moves_only_the_rows_and_the_variants_of_its_identifiers():
    config = models.config(num_puzzle_identifiers=12, puzzle_emb_variants=3)
    recipe = models.recipe(weight_decay=0.0, weight_format="float32")
    before = random_weights(config)
    state = hrm.init_training(config, recipe, hrm.from_state_dict(before, config))
    batch = random_batch(config, 8) | {"puzzle_identifiers": np.int32([3, 5, 9, 11] * 2)}
    after = by_name(hrm.train_step(state, batch, config, recipe)[0].params)
    for name, moved in ("puzzle_emb.weights", [1, 3]), ("embed_variant.embedding_weight", [0, 2]):
        assert np.flatnonzero((after[name] != before[name]).any(1)).tolist() == moved
    with pytest.raises(ValueError, match="4 rows, and none for the identifier 12"):
        hrm.apply(hrm.from_state_dict(after, config), config, batch["inputs"][:1], np.int32([12]))


def test_a_preset_trains_on_samples_and_its_model_answers_and_exports(
    built, tmp_path, monkeypatch, capsys, no_curve
):
    monkeypatch.chdir(tmp_path)
    small = "--hidden_size=8", "--num_heads=1", "--L_layers=1", "--L_cycles=1", "--batch_size=4"
    short = "--steps=2", "--validation_size=4"
    command("train", "--preset=quick", f"--data={built}", "--out=run", *small, *short)
    model = hrm.load_checkpoint("run")
    assert (model.config.puzzle_emb_variants, model.config.positions) == (8, 900)
    assert len(model.params["puzzle_emb"]["weights"]) == 3

    Path("b.json").write_text(json.dumps(TASK))
    command("solve", "--checkpoint=run", f"--data={built}", "b.json")
    assert "task b, question 1" in capsys.readouterr().out

    command("export", "--checkpoint=run", "--out=model.safetensors")
    assert "puzzle_emb_variants=8, so it will not run" in capsys.readouterr().out
    command("import", "--input=model.safetensors", "--out=back")
    back = hrm.load_checkpoint("back")
    assert (back.config, back.description) == (model.config, model.description)
    chex.assert_trees_all_equal(back.params["embed_variant"], model.params["embed_variant"])
