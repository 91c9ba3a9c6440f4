"""`train`, `eval` and `solve` as a user runs them: whole, interrupted, killed and divided."""

import fcntl
import io
import itertools
import os
import re
import shutil
import signal
import sys
import types

import chex
import jax
import numpy as np
import pytest

import flyte_jax as fj
import hrm
from hrm import data
from hrm.checkpoints import array_store, checkpoint
from hrm.commands import solve
from hrm.config import sizes_of
from hrm.model import inference
from hrm.training import evaluation, loop
from tests.hrm_tests import oracle
from tests.hrm_tests.models import CONFIG, RECIPE, by_name, command, refusal
from tests.hrm_tests.runs import losses, on_cpu, records, run_processes, saved_state, training

pytestmark = pytest.mark.usefixtures("no_curve")
PUZZLE, SOLUTION = "1.3..4.22.4..3.1", "1234341221434321"


def after_step(monkeypatch, number, action):
    """Passes the state through `action` once it has had `number` updates."""

    def step(*args):
        state, sums = hrm.train_step(*args)
        return action(state) if int(state.step) == number else state, sums

    monkeypatch.setattr(loop, "train_step", step)


def test_a_run_leaves_two_checkpoints_a_log_and_a_curve(unbroken, dataset):
    assert os.listdir(unbroken / "latest") == ["6"]
    assert (unbroken / "curve.png").read_bytes().startswith(b"\x89PNG")
    log = records(unbroken)
    assert [record["step"] for record in log] == [1, 2, 3, 4, 5, 6]
    seconds = [record["training_seconds"] for record in log]
    assert seconds == sorted(seconds)
    assert seconds[-1] < log[-1]["seconds"]  # That has two validations and saves too.
    candidates = [
        (
            (r[f"valid/{kind}/exact_accuracy"], r[f"valid/{kind}/accuracy"]),
            r["step"],
            kind == "average",
        )
        for r, kind in itertools.product(log[1::2], ("weights", "average"))
    ]
    best = hrm.load_checkpoint(unbroken)
    assert (best.score, best.step, best.averaged) == max(candidates)  # The average wins a tie.
    assert (best.config, best.recipe) == (CONFIG, RECIPE)
    assert best.description == data.load(dataset, "train").description
    assert best.params["lm_head"]["weight"].format == fj.flyte24
    assert hrm.load_checkpoint(unbroken / "latest").step == 6


def test_an_average_that_wins_is_the_best_checkpoint(dataset, tmp_path, monkeypatch):
    scores = iter([0, 0.25, 0.5])  # While compiling; then of the weights, and of their average.

    def evaluate(*_):
        return evaluation.Evaluation(*[evaluation.Scores(8, next(scores), 0, 0, 1)] * 2)

    monkeypatch.setattr(evaluation, "evaluate", evaluate)
    command(*training(dataset, tmp_path, "--validate_every=6"))
    best, state = hrm.load_checkpoint(tmp_path), saved_state(tmp_path)
    assert (best.averaged, best.score) == (True, (0.5, 0))
    chex.assert_trees_all_equal(best.params, state.params | state.average)


def test_steps_are_timed_apart_from_validation(dataset, tmp_path, monkeypatch, capsys):
    elapsed = []

    def taking(seconds, function):
        return lambda *args: elapsed.append(seconds) or function(*args)

    monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=lambda: sum(elapsed)))
    monkeypatch.setattr(loop, "train_step", taking(0.25, hrm.train_step))
    monkeypatch.setattr(evaluation, "evaluate", taking(50, evaluation.evaluate))
    command(*training(dataset, tmp_path, "--time_limit=0.5"))
    command(*training(dataset, tmp_path))
    shown = capsys.readouterr().out
    assert "Ran 2 steps in 0.5 s, 250.00 ms each.\nValidating and saving took 100.0 s" in shown
    assert "Ran 4 steps in 1.0 s, 250.00 ms each.\nValidating and saving took 200.0 s" in shown
    assert records(tmp_path)[-1]["training_seconds"] == 1.5


def test_a_step_that_does_not_fit_names_remat(dataset, tmp_path, monkeypatch):
    def step(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 85 GiB.")

    monkeypatch.setattr(loop, "train_step", step)
    assert re.search("85 GiB.*--remat.*new --out", refusal(*training(dataset, tmp_path)))


def test_stopped_runs_resume_to_the_same_bits(unbroken, dataset, tmp_path, monkeypatch, capsys):
    command(*training(dataset, tmp_path, "--time_limit=1e-9"))
    shown = capsys.readouterr()
    assert "Stopped at step 1 of 6" in shown.out
    assert "loss" in shown.err
    assert "exact" in shown.err

    after_step(monkeypatch, 3, lambda state: signal.raise_signal(signal.SIGINT) or state)
    with pytest.raises(SystemExit, match="130"):
        command(*training(dataset, tmp_path))
    assert saved_state(tmp_path).step == 3

    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "loss": 0}\n{"step": 5, "lo')  # As a kill would leave it.
    command(*training(dataset, tmp_path))
    chex.assert_trees_all_equal(saved_state(tmp_path), saved_state(unbroken))
    assert losses(tmp_path) == losses(unbroken)


@pytest.mark.parametrize(("step", "message"), [(3, "loss became nan"), (4, "stopped being finite")])
def test_a_nan_stops_the_run_and_is_not_saved(step, message, dataset, tmp_path, monkeypatch):
    def poison(state):
        state.params["q_head"]["bias"] *= np.nan
        return state

    after_step(monkeypatch, step, poison)
    error = refusal(*training(dataset, tmp_path))
    assert message in error
    assert "checkpoint of step 2" in error
    assert saved_state(tmp_path).step == 2
    chex.assert_tree_all_finite(by_name(saved_state(tmp_path).params))


def test_a_save_that_fails_is_reported(dataset, tmp_path, monkeypatch):
    def write(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(array_store, "write", write)
    assert "No space left" in refusal(*training(dataset, tmp_path))


def test_without_a_validation_split_the_test_split_is_not_used(unbroken, dataset, tmp_path, capsys):
    shutil.copytree(dataset, tmp_path / "data", ignore=shutil.ignore_patterns("valid"))
    command(*training(tmp_path / "data", tmp_path / "run", "--time_limit=1e-9"))
    assert "no valid split" in capsys.readouterr().out
    assert records(tmp_path / "run")[0]["valid/weights/count"] == 32


def test_validation_on_training_data_is_a_seeded_sample_across_groups(tmp_path, monkeypatch):
    data.build(tmp_path / "data", generate="sudoku4", count=32, valid_count=0, augment=7)
    (stored,) = data.load(tmp_path / "data", "train").test_batches(32 * 8)
    group_of = {row.tobytes(): i // 8 for i, row in enumerate(stored["inputs"])}
    samples, evaluate = [], evaluation.evaluate

    def spy(*args):
        samples.append([group_of[row.tobytes()] for batch in args[-1] for row in batch["inputs"]])
        return evaluate(*args)

    monkeypatch.setattr(evaluation, "evaluate", spy)
    for _ in range(2):
        flags = "--validation_size=16", "--time_limit=1e-9"
        command(*training(tmp_path / "data", tmp_path / "run", *flags))
    (sample,) = {tuple(groups) for groups in samples if len(groups) == 16}
    assert len(set(sample)) == 16
    assert max(sample) >= 16


def test_a_valid_split_of_single_puzzles_gives_its_first_examples(dataset):
    split = data.load(dataset, "valid")
    batches = evaluation.validation_batches(split, 4, 1, held_out=True)
    chex.assert_trees_all_equal(batches, [next(split.test_batches(4))])


def test_a_folder_is_never_taken_from_other_work(unbroken, dataset):
    assert "lr=0.01, not 0.5" in refusal(*training(dataset, unbroken, "--lr=0.5"))
    assert "began with --preset=small" in refusal(*training(dataset, unbroken, "--preset=tiny"))
    assert "is inside the input" in refusal(*training(dataset, dataset / "run"))
    assert "has files, but no run" in refusal(*training(dataset, dataset))
    with (unbroken / "metrics.jsonl").open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        assert "Another run" in refusal(*training(dataset, unbroken))
    before = losses(unbroken)
    command(*training(dataset, unbroken))
    assert losses(unbroken) == before


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--lr=-1", "lr=-1.0"),
        ("--lr=fast", "--lr: invalid float value: 'fast'"),
        ("--learning_rate=1", "unrecognized arguments: --learning_rate=1"),
        ("--preset=huge", "choose from"),
        ("--time_limit=0", "time_limit=0"),
        ("--log_every=0", "log_every=0"),
        ("--routing=M", "routing='M'"),
        ("--epochs=2", "no --steps with it"),
        ("--process_id=1", "--coordinator=HOST:PORT"),
        ("--data=", "--data: the path is empty"),
        ("puzzles.txt", "unrecognized arguments: puzzles.txt"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flag, message, dataset, tmp_path):
    assert message in refusal(*training(dataset, tmp_path / "run", flag))
    assert not (tmp_path / "run").exists()


def test_the_published_preset_counts_its_steps_in_epochs(dataset, tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr("hrm.commands.train.train", lambda job, _: jobs.append(job) or 0)
    command("train", "--preset=published", f"--data={dataset}", f"--out={tmp_path}")
    assert jobs[0].recipe == hrm.Recipe(steps=20_000 * 32 // 768, augment=True)


def test_a_run_resumes_with_its_own_config_and_recipe(dataset, tmp_path, monkeypatch):
    narrow = {"hidden_size": 16, "puzzle_emb_ndim": 16}
    description = data.load(dataset, "train").description
    config = hrm.Config(**sizes_of(description), **narrow, num_heads=4, H_layers=2, L_layers=2)
    rates = {"lr": 4e-4, "puzzle_emb_lr": 4e-4, "lr_warmup_steps": 300, "lr_min_ratio": 0.1}
    recipe = hrm.Recipe(steps=28_000, batch_size=256, average_decay=0.999, augment=True, **rates)
    params = hrm.init(jax.random.key(0), config, "flyte24")
    begun = checkpoint.Checkpoint(params, config, description, recipe)
    checkpoint.write(tmp_path / "latest", begun)
    flags = "train", f"--data={dataset}", *(f"--{name}={size}" for name, size in narrow.items())
    assert "has H_cycles=2, not 3. To" in refusal(*flags, f"--out={tmp_path}", "--H_cycles=3")

    jobs = []
    monkeypatch.setattr("hrm.commands.train.train", lambda job, _: jobs.append(job) or 0)
    command("train", f"--data={dataset}", f"--out={tmp_path}")
    command(*flags, f"--out={tmp_path}/new")
    assert (jobs[0].config, jobs[0].recipe) == (config, recipe)
    assert (jobs[1].config.H_cycles, jobs[1].recipe.extra_clues) == (3, 0.5)


def test_extra_clues_are_for_sudoku_alone(tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr("hrm.commands.train.train", lambda job, _: jobs.append(job) or 0)
    command("data", "--generate=maze", "--count=2", f"--out={tmp_path}/data")
    flags = "train", "--preset=small", f"--data={tmp_path}/data", f"--out={tmp_path}/run"
    command(*flags)
    assert (jobs[0].recipe.extra_clues, jobs[0].recipe.augment) == (0, True)
    assert "--extra_clues does not apply" in refusal(*flags, "--extra_clues=0.1")


def test_eval_matches_the_oracle_and_ignores_padding(unbroken, dataset, capsys):
    (batch,) = data.load(dataset, "test").test_batches(11)
    weights, states = by_name(hrm.load_checkpoint(unbroken).params), None
    for _ in range(3):
        states, logits, q = oracle.segment(weights, CONFIG, batch["inputs"], [0] * 11, states)
        assert (q[:, 0] < 0).all()
    right = logits.argmax(-1) == batch["labels"]
    command("eval", f"--checkpoint={unbroken}", f"--data={dataset}")
    lines = capsys.readouterr().out.splitlines()
    both = "{0:.1%} at the first halt, {0:.1%} after all 3 steps".format
    assert lines[0] == f"Exact accuracy:  {both(right.all(1).mean())}"
    assert lines[1] == f"Solved:          {both(right.all(1).mean())}"
    assert lines[2] == f"Token accuracy:  {both(right.mean())}"
    assert "11, the test split" in lines[5]


def test_eval_takes_no_larger_batch_than_the_split(unbroken, dataset, capsys):
    argv = "eval", f"--checkpoint={unbroken}", f"--data={dataset}", "--split=valid"
    command(*argv)
    expected = capsys.readouterr().out
    command(*argv, f"--batch_size={10**15}")
    assert capsys.readouterr().out == expected


def test_a_checkpoint_refuses_other_data(unbroken, dataset, tmp_path):
    data.build(tmp_path / "nine", generate="sudoku9", count=1, valid_count=1, test_count=1)
    error = refusal("eval", f"--checkpoint={unbroken}", f"--data={tmp_path / 'nine'}")
    assert "vocabulary 6" in error
    assert "vocabulary 11" in error

    shutil.copytree(dataset, renamed := tmp_path / "renamed")
    (renamed / "identifiers.json").write_text('["another"]')
    for argv in (
        ("eval", f"--checkpoint={unbroken}", f"--data={renamed}"),
        training(renamed, unbroken),
    ):
        error = refusal(*argv)
        for folder in dataset, renamed:
            assert data.load(folder, "test").description.identifiers_digest[:12] in error


def test_solve_prints_the_models_own_grid(unbroken, monkeypatch, capsys):
    weights, states = by_name(hrm.load_checkpoint(unbroken).params), None
    tokens = data.encode_sudoku([list(map(int, PUZZLE.replace(".", "0")))])
    for _ in range(3):
        states, logits, _ = oracle.segment(weights, CONFIG, tokens, [0], states)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PUZZLE.encode())))
    command("solve", f"--checkpoint={unbroken}")
    shown = capsys.readouterr().out
    assert shown.startswith("# standard input, line 1: 3 steps, BREAKS the rules")
    assert data.format_grid(data.decode_sudoku(logits.argmax(-1))) in shown
    assert shown.endswith("# Solved 0 of 1.\n")


def test_solve_judges_rules_and_clues_apart(unbroken, tmp_path, monkeypatch, capsys):
    def predict(params, config, inputs, ids, **_):
        logits = np.eye(6)[data.encode_sudoku([list(map(int, SOLUTION))] * len(inputs))]
        return inference.Prediction(logits, ids, ids + 1)

    monkeypatch.setattr(solve, "predict", predict)
    monkeypatch.setattr(solve, "_CHUNK", 2)
    (file := tmp_path / "three.txt").write_text(f"{PUZZLE}\n{'4':.<16}\n{PUZZLE}\n")
    command("solve", f"--checkpoint={unbroken}", file)
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("#")] == [
        f"# {file}, line 1: 1 step, obeys the rules, keeps the clues",
        f"# {file}, line 2: 1 step, obeys the rules, CHANGES the clues",
        f"# {file}, line 3: 1 step, obeys the rules, keeps the clues",
        "# Solved 2 of 3.",
    ]
    file.write_text("1" + "." * 80)
    assert "9x9 Sudoku of 81 cells" in refusal("solve", f"--checkpoint={unbroken}", file)
    assert "absent.txt" in refusal("solve", f"--checkpoint={unbroken}", tmp_path / "absent.txt")


def test_plan_prints_the_managers_plan(capsys):
    command("plan", "--preset=published", "--batch_size=4", "--routing=L", "--sram_bytes=20000")
    plan = hrm.MemoryTierManager(20_000).plan(hrm.workload(hrm.Config(81, 11), 4), "L")
    assert capsys.readouterr().out == f"{plan}\n"


KILL_WHILE_SAVING_STEP_4 = """
import os, signal
from hrm.checkpoints import array_store
write = array_store.write
def write_and_die(folder, tree):
    checksums = write(folder, tree)
    if folder.name == "training" and tree.step == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return checksums
array_store.write = write_and_die
"""


@pytest.mark.slow
@on_cpu
def test_a_run_killed_in_a_save_resumes_to_the_same_bits(unbroken, dataset, tmp_path):
    argv = training(dataset, tmp_path)
    assert run_processes(KILL_WHILE_SAVING_STEP_4, jax.device_count(), argv) == [-signal.SIGKILL]
    assert checkpoint.newest(tmp_path / "latest").name == "2"
    assert len(checkpoint.drafts(tmp_path / "latest")) == 1
    command(*argv)
    assert os.listdir(tmp_path / "latest") == ["6"]
    chex.assert_trees_all_equal(saved_state(tmp_path), saved_state(unbroken))
    chex.assert_trees_all_equal(*(hrm.load_checkpoint(run).params for run in (tmp_path, unbroken)))
    assert losses(tmp_path) == losses(unbroken)


@pytest.mark.slow
@on_cpu
def test_a_limit_on_file_size_gets_one_message_and_loses_nothing(
    dataset, tmp_path, capfd, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # The limit would cut its entries short.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (14 * 1024,) * 2)"
    assert run_processes(limit, 1, training(dataset, tmp_path)) == [1]
    message = f"error: Could not write {tmp_path}/latest/0, which is unchanged (File too large).\n"
    assert capfd.readouterr().err == message
    command(*training(dataset, tmp_path, "--time_limit=1e-9"))
    assert saved_state(tmp_path).step == 1


def test_microbatches_change_neither_the_losses_nor_the_scores(unbroken, dataset, tmp_path):
    for parts in 0, 3:
        flags = training(dataset, tmp_path / "run", f"--microbatches={parts}")
        assert f"microbatches={parts}, but a device has" in refusal(*flags)
    command(*training(dataset, tmp_path / "run", "--microbatches=2"))
    for divided, whole in zip(records(tmp_path / "run"), records(unbroken), strict=True):
        names = [name for name in whole if not name.endswith("seconds")]
        expected = [whole[name] for name in names]
        assert [divided[name] for name in names] == pytest.approx(expected, abs=1e-3)
