"""ARC's files, datasets, votes and pictures."""

import collections
import json
import re
import sys
import tarfile

import numpy as np
import pytest

from hrm import data, tasks
from hrm.tasks.arc import building, canvas, reader
from tests.hrm_tests.data_tests.arc_samples import (
    on_canvas,
    random_tasks,
    rows,
    varied,
    vote_with_labels,
    write_folder,
    write_kaggle,
)
from tests.hrm_tests.models import command

TRAINING, HELD_OUT = random_tasks("a", "b"), random_tasks("c", "d", seed=1)
ARC = tasks.find("arc")


def build(root, training=TRAINING, held_out=HELD_OUT, write=write_folder, augment=20, **flags):
    paths = {"input": write(root / "in", training), "test_input": write(root / "held", held_out)}
    return data.build(root / "out", task="arc", augment=augment, **paths, **flags)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    build(root := tmp_path_factory.mktemp("arc"))
    return root / "out"


@pytest.mark.parametrize("split", ["train", "test"])
def test_each_row_is_its_pair_under_the_named_variant(built, split):
    by_name, offsets = collections.defaultdict(list), set()
    for name, *sides in rows(built, split):
        by_name[name].append(sides)
    assert len(by_name) == 21 * (4 if split == "train" else 2)
    for name, examples in by_name.items():
        task = (TRAINING | HELD_OUT)[name[0]]
        pairs = task["train"] + task["test"] if name[0] in TRAINING else task[split]
        corners = [divmod(np.argmax(inputs >= 2), 30) for inputs, _ in examples]
        assert (0, 0) in corners
        offsets |= set(corners)
        for pair, sides, corner in zip(pairs, examples, corners, strict=True):
            expected = [on_canvas(varied(grid, name), *corner) for grid in pair.values()]
            np.testing.assert_array_equal(sides, expected)
    assert len(offsets) > 10 if split == "train" else offsets == {(0, 0)}
    assert {name[5:6] for name in by_name} >= set("01234567")
    assert all(re.fullmatch(r"\w(\|\|\|t\d\|\|\|0[1-9]{9})?", name) for name in by_name)


def test_the_files_are_those_of_the_authors(built):
    names = json.loads((built / "identifiers.json").read_text())
    assert names[:2] + names[22::21] == ["<blank>", "a", "b", "c", "d"]
    assert json.loads((built / "test_puzzles.json").read_text()) == HELD_OUT
    assert json.loads((built / "test/dataset.json").read_text())["total_puzzles"] == 42
    assert np.load(built / "train/all__group_indices.npy").tolist() == [0, 21, 42, 63, 84]
    assert data.load(built, "test").count_examples(groups=1) == 42


def test_a_task_has_only_its_distinct_variants(tmp_path):
    pairs = [{"input": [[0]], "output": [[5]]}, {"input": [[5]], "output": [[0]]}]
    build(tmp_path, {"dot": {"train": pairs[:1], "test": pairs[1:]}}, augment=100)
    assert sum(name.startswith("dot") for name in data.load(tmp_path / "out", "train").names) == 9


def test_kaggles_files_give_the_same_dataset(built, tmp_path):
    build(tmp_path, write=write_kaggle)
    assert contents(tmp_path / "out") == contents(built)


def test_a_file_with_a_byte_order_mark_and_decimal_points_reads_the_same():
    text = re.sub(r"\d", r"\g<0>.0", json.dumps(TRAINING["a"]))
    [task] = reader.parse(text.encode("utf-16"), "folder/a.json")
    assert (task.name, building._as_json(task)) == ("a", TRAINING["a"])


def test_missing_outputs_are_neither_trained_on_nor_scored(built, tmp_path):
    summary = build(tmp_path, write=lambda *args: write_kaggle(*args, solutions=False))
    assert "neither trained on nor scored: 8." in summary
    train, test = (rows(tmp_path / "out", split) for split in ("train", "test"))
    assert len(train) == 4 * 21 * 2
    assert all(label.any() for *_, label in train)
    assert len(test) == 2 * 21 * 2
    assert not any(label.any() for *_, label in test)
    scores, counts, submission = vote_with_labels(tmp_path / "out")
    assert set(scores.values()) == {None}
    assert counts == {"tasks": 2, "scored_tasks": 0}
    assert submission["c"] == [{"attempt_1": [[0]], "attempt_2": [[0]]}] * 2


def test_held_out_outputs_do_not_change_the_training_split(built, tmp_path):
    flags = {"input": built.parent / "in", "augment": 20, "task": "arc"}
    data.build(tmp_path / "out", test_input=write_kaggle(tmp_path / "k", HELD_OUT, False), **flags)
    assert contents(tmp_path / "out/train") == contents(built / "train")


def test_a_held_out_pair_is_not_trained_on_under_its_own_task(tmp_path):
    pair = HELD_OUT["c"]["test"][1]
    leaky = {"c": HELD_OUT["c"] | {"train": [pair, *HELD_OUT["c"]["train"]]}}
    summary = build(tmp_path, {"a": {"train": [pair], "test": [pair]}} | leaky, leaky, augment=0)
    assert "pair 2 of the held-out task c is repeated in its own demonstrations" in summary
    assert "pair 2 of the held-out task c is repeated in the task a," in summary
    assert "--test_input has their names: 1." in summary
    own = [x for name, x, _ in rows(tmp_path / "out", "train") if name == "c"]
    kept = [(np.ravel(pair["input"]) + 2).tolist() for pair in HELD_OUT["c"]["train"]]
    assert [x[x >= 2].tolist() for x in own] == kept


def test_counts_hold_out_tasks_of_the_input(tmp_path):
    folder = write_folder(tmp_path / "in/nested", random_tasks(*"abcdefghij")).parent
    (folder / "._a.json").write_bytes(b"\0\5\26\7")
    assert "10 train, 0 valid, 1 test" in data.build(tmp_path / "x", task="arc", input=folder)
    flags = {"task": "arc", "input": folder, "valid_count": 2, "test_count": 3}
    assert "9 train, 2 valid, 3 test" in data.build(tmp_path / "y", count=4, **flags)
    assert vote_with_labels(tmp_path / "y", "valid").scores["pass@1"] == 1
    with pytest.raises(ValueError, match="has 10 tasks to use, too few"):
        data.build(tmp_path / "z", count=6, **flags)


@pytest.mark.slow
def test_labels_score_100_percent_on_the_public_evaluation_tasks(shared, tmp_path):
    with tarfile.open(shared / "hrm/arc-agi-1.tar.xz") as archive:
        files = [(m.name.split("/"), archive.extractfile(m)) for m in archive if m.isfile()]
        training, held_out = (
            {
                path[-1].removesuffix(".json"): json.load(file)
                for path, file in files
                if part in path
            }
            for part in ("training", "evaluation")
        )
    summary = build(tmp_path, training, held_out, write_kaggle, augment=2)
    [repeat] = [line for line in summary.splitlines() if "repeated" in line]
    assert "070dd51e" in repeat
    assert "40853293" in repeat
    scores, counts, submission = vote_with_labels(tmp_path / "out")
    assert set(scores.values()) == {1}
    assert counts == {"tasks": 400, "scored_tasks": 400}
    assert submission == {
        name: [dict.fromkeys(["attempt_1", "attempt_2"], pair["output"]) for pair in task["test"]]
        for name, task in held_out.items()
    }

    def pairs(split):
        return {
            (name.partition("|")[0], x[x >= 2].tobytes(), y[y >= 2].tobytes())
            for name, x, y in rows(tmp_path / "out", split)
        }

    assert not pairs("train") & pairs("test")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": [[1, 2], [3]]}, "ragged, with 1 cells in row 2"),
        ({"input": [[10]]}, "row 1 has the colour 10"),
        ({"output": [[1], [-1]]}, "output: row 2 has the colour -1"),
        ({"input": [[True]]}, "colour True"),
        ({"input": [[1.5]]}, "colour 1.5"),
        ({"input": [[]]}, "Give a list of rows"),
        ({"input": None}, 'the key "input" is missing'),
        ({"output": None}, 'the key "output" is missing'),
    ],
)
@pytest.mark.parametrize("write", [write_folder, write_kaggle])
def test_a_bad_pair_is_named_with_its_file_and_task(tmp_path, write, change, message):
    good = {"input": [[1]], "output": [[2]]}
    bad = {key: grid for key, grid in (good | change).items() if grid is not None}
    with pytest.raises(ValueError, match=rf"in.\w+\.json, task odd, train pair 2.*{message}"):
        build(tmp_path, {"odd": {"train": [good, bad], "test": [good]}}, write=write)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("challenges", '{"a": {"test": []}}', 'task a: the key "train" is missing'),
        ("challenges", '{"a": {"train": []}}', "task a: .* Give a list of pairs"),
        ("challenges", '{"a": 1, "a": 2}', "repeats the key 'a'"),
        ("challenges", '{"a_t1_0123456789": {}}', "form of a variant's"),
        ("challenges", '{"a": ', "not valid JSON.* line 1"),
        ("challenges", "[" * 100_000, "not valid JSON"),
        ("challenges", "[]", "Give a task"),
        ("challenges", "<html>", "a web page"),
        ("solutions", '{"b": []}', "task a: it is missing"),
        ("solutions", '{"a": [[[1]]]}', "task a: .* the task has 2"),
        ("solutions", '{"a": [[[1]], [[11]]]}', "task a, output 2: row 1 has the colour 11"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(tmp_path, file, text, message):
    path = write_kaggle(tmp_path / "k", TRAINING)
    path.with_name(f"arc_{file}.json").write_text(text)
    with pytest.raises(ValueError, match=rf"arc_{file}\.json.*{message}"):
        reader.read([path])


def test_sizes_past_the_limits_are_refused(built, tmp_path, monkeypatch):
    flags = {"task": "arc", "input": built.parent / "in"}
    for augment, what in (10**9, "examples, and"), (2_100_000, "variants"), (30_000, "the task a"):
        with pytest.raises(ValueError, match=f"{what}.* the limit is"):
            data.build(tmp_path / "out", augment=augment, **flags)
    monkeypatch.setattr(reader, "MAX_BYTES", 100)
    for path in flags["input"], flags["input"] / "a.json":
        with pytest.raises(ValueError, match="over the limit"):
            reader.read([path])


def test_a_build_that_fails_midway_leaves_the_old_dataset(tmp_path, monkeypatch):
    build(tmp_path, augment=1)
    before, placed, calls = contents(tmp_path), building._placed, iter(range(3, -1, -1))

    def failing(*args):
        if not next(calls):
            raise OSError("No space left on device")
        return placed(*args)

    flags = {"task": "arc", "input": tmp_path / "in", "test_input": tmp_path / "held"}
    monkeypatch.setattr(building, "_placed", failing)
    with pytest.raises(OSError, match="unchanged"):
        data.build(tmp_path / "out", overwrite=True, **flags)
    assert contents(tmp_path) == before
    monkeypatch.undo()
    assert "4 variants" in data.build(tmp_path / "out", overwrite=True, **flags)


def test_every_input_is_read_and_only_tasks_that_are_too_large_are_left_out(tmp_path):
    large = random_tasks("large")
    large["large"]["test"][0]["output"] = [[0] * 31]
    first = write_folder(tmp_path / "first", TRAINING | large)
    (first / "linked").symlink_to(write_folder(tmp_path / "elsewhere", HELD_OUT))
    (first / "circle").symlink_to(first)
    second = write_kaggle(tmp_path / "second", random_tasks("e"))
    command("data", "--task=arc", f"--input={first}", f"--input={second}", f"--out={tmp_path}/out")
    assert data.load(tmp_path / "out", "train").names == ["<blank>", *"abcde"]
    assert "task large: it has a grid of 1x31" in (tmp_path / "out/left_out.txt").read_text()
    with pytest.raises(ValueError, match="is inside the input"):
        data.build(first / "out", task="arc", input=first)


def test_the_hrm_authors_dataset_is_recognised_and_scored(tmp_path):
    build(tmp_path)
    names = tmp_path / "out/identifiers.json"
    names.write_text(names.read_text().replace("|||", "_"))
    for path in tmp_path.glob("out/*/dataset.json"):
        fields = json.loads(path.read_text())
        path.write_text(json.dumps({k: fields[k] for k in fields.keys() - {"task", "sha256"}}))
    assert data.load(tmp_path / "out", "train").description.task == "arc"
    scores, counts, _ = vote_with_labels(tmp_path / "out")
    assert (scores["pass@1"], counts["tasks"]) == (1, 2)


def test_the_crop_is_the_largest_rectangle_with_the_fewest_rows():
    rng = np.random.default_rng(0)
    for share in np.linspace(0.01, 0.6, 60):
        tokens = np.where(
            rng.random((30, 30)) < share, rng.integers(2), rng.integers(2, 12, (30, 30))
        )
        sizes = [(h, w) for h in range(31) for w in range(31) if (tokens[:h, :w] >= 2).all()]
        height, width = max(sizes, key=lambda size: (size[0] * size[1], -size[0], -size[1]))
        np.testing.assert_array_equal(canvas.crop(tokens.ravel()), tokens[:height, :width] - 2)


def answers(task, question, output, *votes):
    """One answer for each vote, a grid and its q_halt, each from another variant."""
    for index, (grid, q_halt) in enumerate(votes):
        name = f"{task}|||t{index}|||0234567891" if index else task
        grids = (on_canvas(varied(x, name)) for x in (question, output, grid))
        yield tasks.Answer(name, *grids, q_halt)


@pytest.mark.parametrize(
    ("votes", "top"),
    [
        ([([[1, 2]], 9), ([[3, 4]], -9), ([[3, 4]], -9)], [[[3, 4]], [[1, 2]]]),
        ([([[1, 2]], 0), ([[1], [2]], 1), ([[5]], -1e4)], [[[1], [2]], [[1, 2]]]),
        ([([[5]], 20), ([[5]], -1), ([[1, 2]], 2), ([[1, 2]], 2)], [[[1, 2]], [[5]]]),
        ([([[5]], 0), ([[4]], 0), ([[1, 2]], 0)], [[[5]], [[4]]]),
    ],
    ids=["votes", "confidence", "mean of sigmoids", "first seen"],
)
def test_answers_are_ranked(votes, top):
    scores, _, submission = ARC.vote(answers("t", [[7, 8]], [[1, 2]], *votes))
    assert submission == {"t": [{"attempt_1": top[0], "attempt_2": top[1]}]}
    expected = [top[0] == [[1, 2]], [[1, 2]] in top, True]
    assert [scores[f"pass@{k}"] for k in (1, 2, 5)] == expected


def test_the_score_is_the_mean_over_tasks_of_their_share_of_questions():
    right, wrong = ([[1]], 0), ([[2]], 0)
    cases = ("a", [[3]], right), ("b", [[3]], right), ("b", [[4]], wrong), ("b", [[5]], wrong)
    tally = ARC.vote(x for task, grid, vote in cases for x in answers(task, grid, [[1]], vote))
    assert tally.scores["pass@1"] == pytest.approx((1 + 1 / 3) / 2)


def test_grids_are_coloured_on_a_terminal_only(monkeypatch):
    answer, plain = bytes(on_canvas([[0, 1], [8, 9]]).tolist()), "0 1\n8 9"
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: False)
    assert (ARC.show(answer), ARC.show(bytes(900))) == (plain, "(no grid)")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert len(set(re.findall(r"48;5;(\d+)m", ARC.show(answer)))) == 4
    assert re.sub("\x1b.*?m", "", ARC.show(answer)) == "0 1 \n8 9 "
    monkeypatch.setenv("NO_COLOR", "1")
    assert ARC.show(answer) == plain
