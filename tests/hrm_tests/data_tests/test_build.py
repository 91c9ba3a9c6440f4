"""The `data` command: its splits, its reports, and its care for what is already on disk."""

import itertools
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from flyte_jax._files import atomic
from hrm import data
from hrm.tasks.sudoku import solver
from tests.hrm_tests.data_tests.samples import sudokus, text
from tests.hrm_tests.models import command, refusal

PUZZLES = sudokus(30)
LINES = [text(clues) for clues, _ in PUZZLES]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, lines):
    Path(name).write_text("\n".join(lines))
    return name


def examples(folder, split):
    dataset = data.load(folder, split)
    batch = next(dataset.test_batches(len(dataset)))
    return batch["inputs"], batch["labels"]


def puzzles(folder, split):
    return [text(grid) for grid in data.decode_sudoku(examples(folder, split)[0])]


def contents(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_test_puzzles_stay_out_of_the_other_splits():
    tests = [line.replace(".", "0") for line in LINES[20:]]
    summary = data.build("out", input=save("a", LINES[:25]), test_input=save("b", tests))
    assert "18 train, 2 valid, 10 test" in summary
    assert "5 in the test set" in summary
    assert puzzles("out", "test") == LINES[20:]
    assert sorted(puzzles("out", "train") + puzzles("out", "valid")) == sorted(LINES[:20])
    for clues, solution in data.decode_sudoku(examples("out", "train")).swapaxes(0, 1).tolist():
        assert dict(PUZZLES)[tuple(clues)] == tuple(solution)


def test_a_smaller_training_set_keeps_the_held_out_puzzles():
    data.build("all", input=save("a", LINES))
    data.build("few", input="a", count=5)
    assert len(puzzles("few", "train")) == 5
    assert set(puzzles("few", "train")) < set(puzzles("all", "train"))
    assert all(puzzles("few", split) == puzzles("all", split) for split in ("valid", "test"))


def test_count_solves_only_the_puzzles_that_it_needs(monkeypatch):
    solve, solved = solver.solve, []
    monkeypatch.setattr(solver, "solve", lambda clues: solved.append(clues) or solve(clues))
    summary = data.build("out", input=save("a", LINES + LINES[:9]), count=4, seed=3)
    assert len(solved) == 4 + 3 + 3
    assert "not checked: 20." in summary
    assert "9 repeated" in summary
    # These are the splits that solving the whole file gives.
    found = [[LINES.index(p) for p in puzzles("out", split)] for split in data.splits("out")]
    assert found == [[10, 17, 18, 28], [20, 23, 26], [3, 12, 27]]


def test_count_draws_others_in_place_of_unusable_puzzles():
    ambiguous = [f"{digit}{'.' * cell}1".ljust(81, ".") for digit in "234" for cell in range(4)]
    file = save("a", ambiguous + LINES[:12])
    summary = data.build("some", input=file, count=5)
    assert "5 train, 2 valid, 2 test" in summary
    assert "ambiguous" in Path("some/left_out.txt").read_text()
    used = [puzzle for split in data.splits("some") for puzzle in puzzles("some", split)]
    assert len(set(used) & set(LINES)) == 9
    assert "10 train, 1 valid, 1 test" in data.build("all", input=file, count=10)
    with pytest.raises(ValueError, match="12 usable puzzles, too few"):
        data.build("more", input=file, count=11)


def test_another_seed_gives_the_same_input_another_fingerprint():
    for out, seed in ("a", 0), ("b", 0), ("c", 1):
        data.build(out, input=save("p", LINES), seed=seed)
    a, b, c = (data.load(out, "train").fingerprint for out in "abc")
    assert a == b != c


def test_unfit_puzzles_are_reported_with_their_lines():
    wrong = f"{LINES[1]},{text(PUZZLES[2][1])}"
    lines = [
        "Title",
        LINES[0],
        "11" + "." * 79,
        "1" + "." * 80,
        wrong,
        text(PUZZLES[3][1]),
        LINES[0],
    ]
    summary = data.build("out", input=save("p.txt", lines))
    faults = ["unsolvable", "ambiguous", "wrongly solved", "already solved", "repeated"]
    expected = [[f"p.txt, line {line}", fault] for line, fault in enumerate(faults, 3)]
    report = Path("out/left_out.txt").read_text().splitlines()
    assert [line.split(": ")[:2] for line in report] == expected
    assert all(line in summary for line in report[:4])
    assert data.splits("out") == ["train"]
    assert puzzles("out", "train") == LINES[:1]


def test_a_given_solution_needs_no_search(monkeypatch):
    monkeypatch.delattr(solver, "solve")
    data.build("out", input=save("p.csv", [f"{text(x)},{text(y)}" for x, y in PUZZLES[:5]]))
    assert puzzles("out", "train") == LINES[:5]


@pytest.mark.parametrize(("flags", "lines"), [((), [3]), (["--check_unique"], [2, 3])])
def test_a_second_solution_is_sought_only_on_request(flags, lines):
    clues, solution = map(text, PUZZLES[0])
    ambiguous = [solution[:count].ljust(81, ".") for count in (27, 16)]  # 16 clues are too few.
    file = save("p.csv", [f"{puzzle},{solution}" for puzzle in (clues, *ambiguous)])
    command("data", f"--input={file}", "--out=out", *flags)
    expected = [f"p.csv, line {line}: ambiguous: it has several solutions" for line in lines]
    assert Path("out/left_out.txt").read_text().splitlines() == expected


@pytest.mark.parametrize("source", ["sudoku4", "maze"])
def test_check_unique_is_refused_where_it_has_no_effect(source):
    assert "has no effect" in refusal("data", f"--generate={source}", "--out=o", "--check_unique")


def test_a_file_without_a_usable_puzzle_is_an_error(monkeypatch):
    monkeypatch.setattr(solver, "MAX_GUESSES", 3)
    with pytest.raises(ValueError, match=r"(?s)40 undecided.*p, line 1: undecided.*and 10 more"):
        data.build("out", input=save("p", ["0" * 81] * 40))
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("kind", "task", "seq_len", "vocab_size"),
    [("sudoku4", "sudoku", 16, 6), ("sudoku9", "sudoku", 81, 11), ("maze", "maze", 900, 6)],
)
def test_generated_datasets_follow_their_seed(kind, task, seq_len, vocab_size):
    for out, seed in ("a", 0), ("b", 0), ("c", 1):
        summary = data.build(out, generate=kind, count=10, seed=seed)
        assert "10 train, 1 valid, 1 test" in summary
    assert contents("a") == contents("b") != contents("c")
    found = data.load("a", "train").description
    assert (found.task, found.seq_len, found.vocab_size) == (task, seq_len, vocab_size)


def test_generated_puzzles_avoid_the_test_file():
    data.build("a", generate="sudoku4", count=9)
    data.build("b", generate="sudoku4", count=9, test_input=save("t", puzzles("a", "train")))
    assert not set(puzzles("b", "train")) & set(puzzles("b", "test"))


def test_stored_copies_form_groups_and_are_never_held_out_puzzles():
    near_twins = [
        text(grid)[:i] + "." + text(grid)[i + 1 :] for _, grid in PUZZLES for i in range(5)
    ]
    data.build("out", input=save("p", near_twins), count=20, valid_count=100, augment=9)
    train = puzzles("out", "train")
    assert np.load("out/train/all__group_indices.npy").tolist() == list(range(0, 201, 10))
    assert set(train[::10]) < set(near_twins)
    assert len(set(train)) > 150
    assert not set(train) & {*puzzles("out", "valid"), *puzzles("out", "test")}
    assert len(puzzles("out", "valid")) == 100


def test_mazes_are_stored_in_eight_orientations():
    data.build("out", generate="maze", count=1, augment=7)
    inputs, labels = examples("out", "train")
    first = labels[0].reshape(30, 30)
    turns = {np.rot90(side, turn).tobytes() for side in (first, first.T) for turn in range(4)}
    assert {label.tobytes() for label in labels} == turns
    np.testing.assert_array_equal(inputs, np.where(labels == 5, 2, labels))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Got neither"),
        ({"input": "p", "generate": "maze"}, "Got both"),
        ({"generate": "sudoku"}, "maze, sudoku4, sudoku9, but got 'sudoku'"),
        ({"generate": "maze", "count": 0}, "--count must be an integer from 1 up, but got 0"),
        ({"generate": "maze", "seed": -1}, "--seed .* got -1"),
        ({"generate": "maze", "augment": 8}, "at most 7"),
        ({"generate": "maze", "test_input": "p"}, "p holds no maze"),
        ({"generate": "sudoku4", "test_input": "p"}, "p holds 9x9 Sudoku, but .* 4x4 Sudoku"),
        ({"generate": "maze", "task": "sudoku"}, "one of sudoku4, sudoku9, but got 'maze'"),
        ({"generate": "maze", "task": "tokens"}, "tokens generates no puzzles"),
        ({"generate": "sudoku4", "valid_count": 10**9}, "limit is 1,000,000"),
        ({"input": "p", "augment": 10**9}, "Lower --count or --augment"),
        ({"input": "p", "valid_count": 3}, "3 usable puzzles, too few"),
        ({"input": "p", "test_input": "p"}, "no puzzle to use: 3 in the test set"),
        ({"input": "p", "test_input": "p", "test_count": 1}, "Leave out --test_count=1"),
        ({"input": "absent"}, "Cannot read absent: No such file"),
        ({"input": "mixed"}, "mixed, line 2: this puzzle is 4x4"),
    ],
)
def test_mistakes(options, message):
    save("p", LINES[:3])
    save("mixed", [LINES[0], "1" + "." * 15])
    with pytest.raises(ValueError, match=message):
        data.build("out", **options)
    assert not Path("out").exists()


def test_only_a_dataset_is_overwritten_and_only_on_request():
    data.build("out", generate="sudoku4", count=10)
    with pytest.raises(ValueError, match="Pass --overwrite"):
        data.build("out", generate="sudoku4", count=5)
    assert len(data.load("out", "train")) == 10
    data.build("out", generate="sudoku4", count=5, overwrite=True)
    assert data.splits("out") == ["train"]

    save("out/train/notes.txt", ["mine"])
    before = contents(".")
    for out, message in [
        ("out", "holds 'train/notes.txt'"),
        ("out/train/notes.txt", "is a file"),
        (".", "current folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            data.build(out, generate="sudoku4", count=1, overwrite=True)
    assert contents(".") == before


@pytest.mark.parametrize("stage", ["writing", "renaming"])
def test_an_interrupted_build_keeps_the_old_dataset(monkeypatch, stage):
    data.build("out", generate="sudoku4", count=10)
    before, rename = contents("."), Path.rename

    def interrupt(path, target=None):
        if stage == "writing" or path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    victim = (atomic, "write_text") if stage == "writing" else (Path, "rename")
    monkeypatch.setattr(*victim, interrupt)
    with pytest.raises(KeyboardInterrupt):
        data.build("out", generate="sudoku4", count=5, overwrite=True)
    assert contents(".") == before


def test_a_write_that_fails_keeps_the_old_dataset():
    """As under `ulimit -f 14`. Each array is a little longer, so only its last write fails."""
    data.build("out", generate="sudoku4", count=10)
    before, limits = contents("."), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (14 * 1024, limits[1]))
    try:
        error = refusal(
            "data", "--generate=sudoku4", "--count=100", "--augment=9", "--out=out", "--overwrite"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "out, which is unchanged" in error
    assert "File too large" in error
    assert contents(".") == before


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_lack_of_memory_is_an_error_with_a_remedy():
    """As under `ulimit -v`, with half a GiB to spare for 2 GB of tokens."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, limits[1]))
    try:
        error = refusal("data", "--generate=sudoku4", "--count=500", "--augment=130000", "--out=o")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert "Lower --count or --augment" in error
    assert not contents(".")


def test_the_command(capsys):
    counts = "--count=4", "--valid_count=2", "--test_count=3"
    command("data", "--generate=sudoku4", "--out=new/a\x1b", *counts)
    assert capsys.readouterr().out == "Wrote 4x4 Sudoku to new/a\\x1b: 4 train, 2 valid, 3 test.\n"
    assert "--out=DIR" in refusal("data", "--generate=maze")


def test_several_inputs_are_all_read():
    flags = f"--input={save('a', LINES[:10])}", f"--input={save('b', LINES[9:20])}"
    tests = f"--test_input={save('c', LINES[20:25])}", f"--test_input={save('d', LINES[25:])}"
    command("data", *flags, *tests, "--valid_count=0", "--out=out")
    assert (puzzles("out", "train"), puzzles("out", "test")) == (LINES[:20], LINES[20:])
    assert (
        "b, line 1: repeated: it is the puzzle of line 10 of a"
        in Path("out/left_out.txt").read_text()
    )
    for name, value in ("x", 1), ("y", 2):
        np.savez(name, inputs=[[value]], labels=[[value]])
    data.build("tokens", input=["x.npz", "y.npz"])
    assert len(data.load("tokens", "train")) == 2


def forms_of_4x4(puzzle):
    """Returns every arrangement of a puzzle's text, with its digits named in their order."""
    orders = [x for x in itertools.permutations(range(4)) if {x[0], x[1]} in ({0, 1}, {2, 3})]
    grid, forms = np.array(list(puzzle)).reshape(4, 4), set()
    for turned, rows, columns in itertools.product((grid, grid.T), orders, orders):
        cells = "".join(turned[np.ix_(rows, columns)].flat)
        names = dict(zip(dict.fromkeys(cells.replace(".", "")), "abcd", strict=False))
        forms.add(cells.translate(str.maketrans(names)))
    return frozenset(forms)


def test_no_symmetric_form_of_a_4x4_puzzle_is_in_two_splits():
    sizes = {"count": 200, "valid_count": 20, "test_count": 30}
    data.build("generated", generate="sudoku4", **sizes)
    pool = save("pool", {text(grid) for grid, _ in sudokus(300, cells=16)})
    data.build("read", input=pool, **sizes)
    data.build(
        "tested",
        input=pool,
        test_input=save("t", puzzles("generated", "test")),
        count=200,
        valid_count=20,
    )
    for folder in "generated", "read", "tested":
        splits = [puzzles(folder, split) for split in ("train", "valid", "test")]
        assert list(map(len, splits)) == [200, 20, 30]
        classes = [set(map(forms_of_4x4, split)) for split in splits]
        assert len(set.union(*classes)) == sum(map(len, classes))


def test_a_kill_between_the_renames_of_an_overwrite_leaves_the_old_dataset():
    data.build("out", input=save("a", LINES))
    before = puzzles("out", "train")
    Path("out").rename(atomic._set_aside(Path("out").resolve()))
    assert data.load("out", "train").description.total_groups == len(before)
    assert "already holds a dataset" in refusal("data", "--input=a", "--out=out")
    data.build("out", input="a", count=5, overwrite=True)
    assert (len(puzzles("out", "train")), len(list(Path().iterdir()))) == (5, 2)
