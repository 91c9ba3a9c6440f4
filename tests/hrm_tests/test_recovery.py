"""Runs whose folder has an awkward name, has lost files, or meets other data."""

import json
import shutil

import chex
import pytest

import hrm
from hrm import data
from hrm.checkpoints import manifest
from hrm.training import loop
from tests.hrm_tests.models import command, refusal
from tests.hrm_tests.runs import losses, saved_state, training

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_curve")]
ONE_STEP = "--time_limit=1e-9"


@pytest.fixture(scope="module")
def stopped(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    command(*training(dataset, out, ONE_STEP))
    return out


@pytest.fixture
def run(stopped, tmp_path):
    """A run that has made one of its six steps."""
    return shutil.copytree(stopped, tmp_path / "run")


def test_a_run_that_is_stopped_saves_before_it_validates(dataset, tmp_path, monkeypatch):
    def killed(*_):
        raise SystemError

    monkeypatch.setattr(loop._Run, "_validate", killed)
    with pytest.raises(SystemError):
        command(*training(dataset, tmp_path, ONE_STEP))
    assert saved_state(tmp_path).step == 1
    monkeypatch.undo()
    command(*training(dataset, tmp_path))
    assert saved_state(tmp_path).step == 6


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def evaluating(run, dataset):
    return "eval", f"--checkpoint={run}", f"--data={dataset}"


def test_paths_may_hold_brackets_and_escape_characters(dataset, tmp_path, capsys):
    parent = tmp_path / "lr[3e-3]\x1b[2J"
    shutil.copytree(dataset, parent / "data", ignore=shutil.ignore_patterns("valid"))
    for _ in range(2):
        command(*training(parent / "data", parent / "run", ONE_STEP))
    assert saved_state(parent / "run").step == 2
    shutil.rmtree(parent / "run" / "best")
    command(*evaluating(parent / "run", parent / "data"))
    shown = capsys.readouterr()
    assert "\x1b" not in shown.out + shown.err
    for words in "data has no valid split", "run is at step 1", "data\n", "run/latest/2":
        assert f"lr[3e-3]\\x1b[2J/{words}" in shown.out


@pytest.mark.parametrize(
    "lost",
    [
        ["latest/1"],
        ["latest/1/checkpoint.json"],
        ["latest"],
        ["latest/1", "metrics.jsonl"],
        ["latest/1", "best"],
    ],
    ids=" and ".join,
)
def test_a_run_without_its_latest_checkpoint_is_not_started_over(run, dataset, lost):
    for name in lost:
        remove(run / name)
    before = contents(run)
    assert f"Restore {run / 'latest'} from a copy, or name a new" in refusal(
        *training(dataset, run)
    )
    assert contents(run) == before


@pytest.mark.parametrize(
    ("draft", "log"), [("", ""), (".flyte-jax-1/new", ""), ("unfinished", '{"step": 1}\n')]
)
def test_a_run_killed_in_its_first_save_starts_again(stopped, dataset, tmp_path, draft, log):
    (tmp_path / "latest" / draft).mkdir(parents=True)
    (tmp_path / "metrics.jsonl").write_text(log)
    command(*training(dataset, tmp_path, ONE_STEP))
    assert losses(tmp_path) == losses(stopped)
    assert [path.name for path in (tmp_path / "latest").iterdir()] == ["1"]


def test_a_damaged_best_stops_eval_but_not_training(run, unbroken, dataset, capsys):
    (file,) = run.glob("best/1/params/d/*")
    file.write_bytes(file.read_bytes()[:10])
    error = refusal(*evaluating(run, dataset))
    assert f"{run / 'best' / '1'} is damaged" in error
    assert f"name {run / 'latest'}" in error
    command(*evaluating(run / "latest", dataset))

    command(*training(dataset, run))
    assert "The best checkpoint is damaged" in capsys.readouterr().out
    chex.assert_trees_all_equal(saved_state(run), saved_state(unbroken))
    chex.assert_trees_all_equal(*(hrm.load_checkpoint(out).params for out in (run, unbroken)))
    assert len(list(run.glob("damaged-best-*/1/checkpoint.json"))) == 1


def test_a_damaged_latest_is_refused_with_nothing_touched(run, dataset):
    next(run.glob("latest/1/training/d/*")).unlink()
    before = contents(run)
    assert f"{run / 'latest' / '1'} is damaged" in refusal(*training(dataset, run))
    assert contents(run) == before


def test_opening_the_latest_in_place_of_the_best_is_said(run, dataset, capsys):
    command(*evaluating(run, dataset))
    assert "latest" not in capsys.readouterr().out.replace(str(run), "")
    (run / "best/1/checkpoint.json").unlink()
    command(*evaluating(run, dataset))
    notice = f"latest checkpoint, {run}/latest/1, because {run}/best/1 has no checkpoint.json."
    assert notice in capsys.readouterr().out
    with pytest.warns(UserWarning, match="best/1 has no checkpoint.json"):
        hrm.load_checkpoint(run)
    assert f"name {run / 'latest'}" in refusal(*evaluating(run / "best", dataset))


@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_run_refuses_other_content_of_the_same_description(run, dataset, tmp_path, split):
    data.build(tmp_path / "other", generate="sudoku4", count=32, valid_count=8, seed=1)
    mixed = shutil.copytree(dataset, tmp_path / "mixed", ignore=shutil.ignore_patterns(split))
    shutil.copytree(tmp_path / "other" / split, mixed / split)
    before = contents(run)
    error = refusal(*training(mixed, run))
    assert f"its {split} split had" in error
    for folder in dataset, mixed:
        assert data.load(folder, split).fingerprint[:12] in error
    assert contents(run) == before


def test_a_run_of_version_1_resumes_and_gains_fingerprints(run, unbroken, dataset):
    for path in run.glob("*/1/checkpoint.json"):
        fields = json.loads(path.read_text()) | {"format_version": 1}
        del fields["fingerprints"], fields["manifest_checksum"], fields["config"]["architecture"]
        fields["description"]["task"] = None  # Releases may infer another task for the same data.
        path.write_text(json.dumps(fields))
    command(*training(dataset, run))
    chex.assert_trees_all_equal(saved_state(run), saved_state(unbroken))
    assert hrm.load_checkpoint(run / "latest").fingerprints.keys() == {"train", "valid"}


def test_the_best_is_scored_again_on_the_examples_that_its_rivals_get(run, dataset, capsys):
    """On the eight rows of one memorised puzzle, it might have had a score that none can beat."""
    best = run / "best" / "1"
    manifest.write(best, manifest.read(best) | {"score": [1.0, 1.0]})
    command(*training(dataset, run, ONE_STEP))
    assert ", 0.0% exact in validation." in capsys.readouterr().out.partition("Best: ")[2]
