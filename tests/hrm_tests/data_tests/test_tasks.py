"""Finding tasks by name, and a task that one file adds."""

import ast
import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest

import hrm
from hrm import data, tasks
from hrm.config import DATA_FIELDS
from tests.hrm_tests.models import CONFIG, RECIPE, command, random_batch, refusal

HERE = Path(__file__).parent


@pytest.fixture
def reverse(tmp_path, monkeypatch):
    """The toy task's module, on the path for this test alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(HERE)
    yield __import__("hrm_task_reverse")
    del sys.modules["hrm_task_reverse"]


def test_the_built_in_tasks():
    assert {"maze", "sudoku", "tokens"} <= set(tasks.built_in())
    assert tasks.find(None) is tasks.find("tokens")
    assert set(tasks.find("sudoku").generators) == {"sudoku4", "sudoku9"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("json", "no task 'json'.*sudoku.*hrm_task_json.py"),
        ("sudoku.solver", "not a task's name"),
        ("_task", "not a task's name"),
        ("empty", "hrm_task_empty.TASK is None"),
    ],
)
def test_a_name_finds_nothing_but_a_task(name, message, tmp_path, monkeypatch):
    (tmp_path / "hrm_task_empty.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=message):
        tasks.find(name)


def test_tasks_import_nothing_else_of_hrm():
    imported = {
        node.module
        for path in Path(tasks.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom)
    }
    assert {tuple(name.split(".")[:2]) for name in imported if name.startswith("hrm")} == {
        ("hrm", "tasks")
    }


@pytest.mark.slow
@pytest.mark.unoptimised
def test_one_file_adds_a_task_that_builds_trains_and_solves(reverse, monkeypatch, capsys):
    traced = []

    def augment(*arguments):
        traced.append(arguments[1].shape)
        return reverse.augment(*arguments)

    monkeypatch.setattr(reverse, "TASK", dataclasses.replace(reverse.TASK, augment=augment))
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # The curve takes a second to draw.
    command("data", "--task=reverse", "--generate=words", "--count=20", "--out=words")
    model = [
        f"--{k}={v}" for k, v in vars(CONFIG).items() if k not in DATA_FIELDS and v is not None
    ]
    command("train", "--data=words", "--out=run", "--steps=2", "--batch_size=8", *model)
    checkpoint = hrm.load_checkpoint("run")
    assert (checkpoint.description.task, checkpoint.step) == ("reverse", 2)
    assert (checkpoint.recipe.augment, checkpoint.recipe.extra_clues) == (True, 0)
    assert traced == [(8, 16)]

    Path("word.txt").write_text("abcde" * 3 + "a")
    capsys.readouterr()
    command("solve", "--checkpoint=run", "word.txt")
    logits = hrm.predict(checkpoint.params, checkpoint.config, [[1, 2, 3, 4, 5] * 3 + [1]], [0])[0]
    caption, answer, *_, total = capsys.readouterr().out.splitlines()
    assert caption.endswith("steps, NOT reversed")
    assert answer == "".join("_abcde"[token] for token in np.argmax(logits[0], -1))
    assert total == "# Solved 0 of 1."


def test_an_added_task_reads_files(reverse):
    Path("words.txt").write_text("abcdeabcdeabcdea\n" * 2)
    assert "1 repeated" in data.build("out", task="reverse", input="words.txt")
    dataset = data.load("out", "train")
    assert dataset.description.task == "reverse"
    assert next(dataset.test_batches(1))["labels"].tolist() == [[1] + [5, 4, 3, 2, 1] * 3]
    assert "have 0 symmetric copies" in refusal(
        "data", "--task=reverse", "--input=words.txt", "--augment=1", "--out=more"
    )


@pytest.mark.parametrize(
    ("word", "message"), [(bytes(16), "only 1 of 2 distinct"), (None, "16 tokens, but .* of 15")]
)
def test_a_faulty_generator_is_named(reverse, monkeypatch, word, message):
    generator = tasks.Generator(reverse.WORDS, lambda rng: (word or rng.randbytes(15),) * 2)
    monkeypatch.setattr(reverse, "TASK", tasks.Task(generators={"words": generator}))
    with pytest.raises(ValueError, match=message):
        data.build("out", task="reverse", generate="words", count=2)


def test_a_task_may_make_its_own_groups_and_identifiers(reverse, monkeypatch):
    tokens = np.arange(48, dtype=np.uint8).reshape(3, 16) % 5 + 1
    arrays = tasks.Arrays(tokens, tokens, *map(np.array, ([0, 2, 3], [0, 2], [1, 2])))

    def make(request):
        return tasks.Contents(reverse.WORDS, {"test": arrays}, ["<blank>", request.input, "b"])

    monkeypatch.setattr(reverse, "TASK", tasks.Task(make=make))
    assert "0 train, 0 valid, 1 test" in data.build("out", task="reverse", input="a")
    dataset = data.load("out", "test")
    assert next(dataset.test_batches(3))["puzzle_identifiers"].tolist() == [1, 1, 2]
    found = dataset.description
    assert (found.num_puzzle_identifiers, found.mean_puzzle_examples) == (3, 1.5)


def test_a_dataset_opens_without_its_task_but_does_not_train(tmp_path):
    data.build(tmp_path / "data", generate="sudoku4", count=2)
    path = tmp_path / "data/train/dataset.json"
    path.write_text(path.read_text().replace('"sudoku"', '"kakuro"').replace("sha256", "other"))
    assert data.load(tmp_path / "data", "train").description.task == "kakuro"
    error = refusal("train", f"--data={tmp_path}/data", f"--out={tmp_path}/run")
    assert "hrm_task_kakuro.py" in error


def test_a_step_refuses_to_augment_a_task_without_symmetries():
    state = hrm.init_training.eval_shape(CONFIG, RECIPE)
    with pytest.raises(ValueError, match="no symmetries"):
        hrm.train_step.trace(state, random_batch(CONFIG, 8), CONFIG, RECIPE, task=tasks.find(None))
