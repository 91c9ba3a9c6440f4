"""Loading the authors' directories and ours, and drawing batches from them."""

import collections
import dataclasses
import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from hrm import data
from hrm.data import _checksums
from tests.hrm_tests.data_tests.samples import example_numbers, text, write_authors_dataset

VERSION_1 = Path(__file__).parent / "data" / "version_1"
CHECKSUMMED = VERSION_1.with_name("version_1_sha256")
AUTHORS_FIELDS = [field.name for field in dataclasses.fields(data.Description)][:-3]
LIKE_ARC = [[3, 3], [1], [4, 4, 4], [2]]


@pytest.fixture
def root(tmp_path):
    return write_authors_dataset(tmp_path / "arc", LIKE_ARC)


@pytest.mark.filterwarnings("error")
def test_version_1_with_checksums_opens():
    dataset = data.load(CHECKSUMMED, "train")
    assert (len(dataset), dataset.description.task) == (2, "sudoku")


def zero_half(path):
    array = np.load(path, mmap_mode="r+")
    array[len(array) // 2 :] = 0


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("all__labels.npy", zero_half),
        ("all__inputs.npy", zero_half),
        ("all__group_indices.npy", lambda path: np.save(path, [0, 2])),
        ("dataset.json", lambda path: changed(ignore_label_id=2)(path)),
        ("../identifiers.json", lambda path: path.write_text('["other"]')),
    ],
)
def test_a_file_that_has_changed_since_the_build_gets_a_warning(tmp_path, name, change):
    shutil.copytree(CHECKSUMMED, root := tmp_path / "copy")
    change(root / "train" / name)
    with pytest.warns(UserWarning, match=f"train, {name} has changed since"):
        assert len(data.load(root, "train")) == 2


@pytest.mark.filterwarnings("error")
def test_a_fresh_dataset_has_checksums_that_ignore_the_layout_of_json(tmp_path):
    data.build(tmp_path, generate="sudoku4", count=2)
    fields = json.loads((path := tmp_path / "train/dataset.json").read_text())
    labels = (tmp_path / "train/all__labels.npy").read_bytes()
    assert fields["sha256"]["all__labels.npy"] == hashlib.sha256(labels).hexdigest()
    path.write_text(json.dumps(fields, sort_keys=True), encoding="utf-16")
    data.load(tmp_path, "train")


@pytest.mark.filterwarnings("error")
def test_version_1_opens():
    assert data.splits(VERSION_1) == ["train", "valid", "test"]
    train, valid, test = (data.load(VERSION_1, split) for split in data.splits(VERSION_1))
    assert (len(train), len(valid), len(test)) == (12, 2, 2)
    assert (train.description.task, train.description.total_groups) == ("sudoku", 6)
    assert train.description.identifiers_digest.startswith("55b844f3f061")  # Checkpoints hold it.
    batch = next(test.test_batches(1))
    assert text(data.decode_sudoku(batch["inputs"][0])) == "423.1.24..4334.."
    assert text(data.decode_sudoku(batch["labels"][0])) == "4231132421433412"


@pytest.mark.parametrize(("seq_len", "vocab_size"), [(81, 11), (900, 6), (900, 12)])
@pytest.mark.parametrize("dtype", ["u1", "i8"])
def test_the_authors_datasets_load_mapped(tmp_path, seq_len, vocab_size, dtype):
    write_authors_dataset(tmp_path, [[1], [1]], seq_len=seq_len, vocab_size=vocab_size, dtype=dtype)
    dataset = data.load(tmp_path, "test")
    assert data.splits(tmp_path) == ["train", "test"]
    assert dataset.description.task is None  # Its sizes alone do not make it Sudoku or mazes.
    np.load(tmp_path / "test/all__inputs.npy", mmap_mode="r+")[1, 3] = 4  # A copy would miss it.
    batch = next(dataset.test_batches(2))
    assert batch["inputs"][1, :4].tolist() == [0, 1, 0, 4]
    assert batch["labels"][1, :4].tolist() == [-100, 1, 5, -100]
    assert {array.dtype.name for array in batch.values()} == {"int32"}


@pytest.mark.parametrize(("kind", "task"), [("sudoku9", "sudoku"), ("maze", "maze")])
@pytest.mark.parametrize("field", ["inputs", "labels"])
def test_data_that_names_no_task_is_told_by_its_examples(tmp_path, kind, task, field):
    data.build(tmp_path, generate=kind, count=3)
    path = tmp_path / "train/dataset.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps({name: fields[name] for name in AUTHORS_FIELDS}))
    assert data.load(tmp_path, "train").description.task == task
    tokens = np.load(tmp_path / f"train/all__{field}.npy", mmap_mode="r+")
    tokens[-1] = np.roll(tokens[-1], 1)
    assert data.load(tmp_path, "train").description.task is None


def test_test_batches_cover_every_set_in_order_and_are_padded(tmp_path):
    write_authors_dataset(tmp_path, [[2], [1, 2]], sets=("easy", "hard"))
    batches = list(data.load(tmp_path, "test").test_batches(4))
    whole = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert example_numbers(whole) == [*range(10), 0, 0]
    assert whole["puzzle_identifiers"].tolist() == [1, 1, 2, 3, 3] * 2 + [0, 0]
    assert np.all(whole["labels"][10:] == -100)


@pytest.mark.parametrize("batch_size", [1, 7, 50])
def test_each_epoch_visits_each_group_once(tmp_path, batch_size):
    dataset = data.load(write_authors_dataset(tmp_path, [[1, 1, 1]] * 20), "train")
    batches = [dataset.training_batch(step, batch_size, seed=0) for step in range(120)]
    epochs = np.reshape([example_numbers(batch) for batch in batches], (-1, 20))
    assert np.all(np.sort(epochs // 3) == np.arange(20))
    assert len(np.unique(epochs // 3, axis=0)) == len(epochs)
    assert np.bincount(epochs.ravel() % 3).min() > epochs.size / 5


def test_a_puzzle_brings_its_examples_shuffled_and_overflow_is_dropped(root):
    dataset = data.load(root, "train")
    sizes = np.concatenate(LIKE_ARC)
    owners = np.repeat(np.arange(1, 8), sizes)
    visits, leaders = collections.Counter(), set()
    for step in range(600):
        batch = dataset.training_batch(step, 5, seed=1)
        numbers, identifiers = example_numbers(batch), batch["puzzle_identifiers"]
        assert identifiers.tolist() == owners[numbers].tolist()
        assert len(numbers) == 5
        whole_puzzle = np.flatnonzero(owners == identifiers[0]).tolist()
        assert sorted(numbers[: len(whole_puzzle)]) == whole_puzzle
        visits.update(set(identifiers.tolist()))
        leaders.add(numbers[0])
    assert leaders == set(range(21))
    by_group = [visits[1] + visits[2], visits[3], visits[4] + visits[5] + visits[6], visits[7]]
    assert max(by_group) < 1.15 * min(by_group)


def test_a_batch_depends_on_its_arguments_alone(root):
    running = data.load(root, "train")
    run = [example_numbers(running.training_batch(step, 32, 3)) for step in range(300)]
    resumed = data.load(root, "train")
    for step in 299, 0, 128, 127:
        assert example_numbers(resumed.training_batch(step, 32, 4)) != run[step]
        assert example_numbers(resumed.training_batch(step, 32, 3)) == run[step]
    assert len(set(map(tuple, run))) == 300


@pytest.mark.parametrize(("arguments", "message"), [((0, 0, 0), "got 0"), ((-1, 4, 0), "step=-1")])
def test_bad_batch_arguments(root, arguments, message):
    with pytest.raises(ValueError, match=message):
        data.load(root, "train").training_batch(*arguments)


def test_descriptions_round_trip_and_compare(root):
    description = data.load(root, "train").description
    assert data.Description.from_json(description.to_json()) == description
    description.check_compatible(dataclasses.replace(description, total_groups=1))
    for change, message in [
        ({"vocab_size": 6}, "vocabulary 12.*vocabulary 6"),
        ({"seq_len": 81}, "length 900.*length 81"),
    ]:
        with pytest.raises(ValueError, match=message):
            description.check_compatible(dataclasses.replace(description, **change))


def test_the_identifier_table_counts_but_its_layout_does_not(root):
    path, before = root / "identifiers.json", data.load(root, "train").description
    names = json.loads(path.read_text())
    path.write_text(json.dumps(names, indent=4), encoding="utf-8-sig")
    assert data.load(root, "train").description == before
    path.write_text(json.dumps(names[::-1]))
    after = data.load(root, "train").description
    both = f"{before.identifiers_digest[:12]}.*{after.identifiers_digest[:12]}"
    with pytest.raises(ValueError, match=both):
        before.check_compatible(after)


def test_the_fingerprint_is_that_which_checkpoints_hold():
    assert data.load(VERSION_1, "train").fingerprint.startswith("fa20b0964a8a0532")


def test_the_fingerprint_follows_the_content_and_not_its_storage(root, tmp_path):
    def fingerprint(name, groups=LIKE_ARC, **options):
        folder = write_authors_dataset(tmp_path / name, groups, **options)
        return data.load(folder, "train").fingerprint

    before = data.load(root, "train").fingerprint
    assert fingerprint("wide", dtype=">i8") == before
    assert fingerprint("regrouped", [[3], [3, 1], [4, 4, 4], [2]]) != before
    seen = {before}
    for field in "inputs", "labels", "puzzle_identifiers":
        np.load(root / f"train/all__{field}.npy", mmap_mode="r+").flat[-1] = 1
        seen.add(data.load(root, "train").fingerprint)
    assert len(seen) == 4


def test_the_fingerprint_of_a_large_set_reads_blocks_up_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("hrm.data._dataset._FINGERPRINT_BLOCKS", 3)
    monkeypatch.setattr("hrm.data._dataset._FINGERPRINT_BLOCK_TOKENS", 900)
    write_authors_dataset(tmp_path, [[9]])
    inputs, covered = np.load(tmp_path / "train/all__inputs.npy", mmap_mode="r+"), []
    for row in range(9):
        before = data.load(tmp_path, "train").fingerprint
        inputs[row, -1] = 1
        covered += [row] * (data.load(tmp_path, "train").fingerprint != before)
    assert covered == [0, 4, 8]


def changed(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def holding(content):
    if isinstance(content, bytes):
        return lambda path: path.write_bytes(content)
    return lambda path: np.save(path, content)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("dataset.json", Path.unlink, "missing"),
        ("dataset.json", holding(b"{"), "not JSON"),
        ("dataset.json", holding(b"version https://git-lfs.github.com"), "git lfs pull"),
        ("dataset.json", changed(task="os.path"), "task must be a name"),
        ("dataset.json", holding(b"[]"), "must hold a dict"),
        ("dataset.json", holding(b"{}"), "pad_id is missing"),
        ("dataset.json", changed(seq_len="900"), "seq_len must be an integer.*'900'"),
        ("dataset.json", changed(pad_id=12), "pad_id must be below vocab_size 12"),
        ("dataset.json", changed(sets=["../test/all"]), "without slashes"),
        ("dataset.json", changed(format_version=2), "version 2.*Upgrade"),
        ("dataset.json", changed(format_version="1"), "must be a number, but got '1'"),
        ("../identifiers.json", holding(b'["<blank>"]'), "lists 1 names.*says 8"),
        ("all__inputs.npy", Path.unlink, "missing"),
        ("all__inputs.npy", holding(b""), "not a NumPy"),
        ("all__inputs.npy", holding(b"version https://git-lfs.github.com"), "git lfs pull"),
        ("all__inputs.npy", lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        ("all__inputs.npy", holding(pickle.dumps([1])), "pickled"),
        ("all__inputs.npy", holding(np.array([{}])), "pickled"),
        ("all__inputs.npy", holding(np.ones((21, 900))), "integers.*float64"),
        ("all__inputs.npy", holding(np.ones((21, 81), int)), r"seq_len 900.*\(21, 81\)"),
        ("all__labels.npy", holding(np.ones((20, 900), int)), r"\(20, 900\).*\(21, 900\)"),
        ("all__puzzle_indices.npy", holding([0, 9, 3, 21]), "rise strictly"),
        ("all__group_indices.npy", holding([0, 8]), "number of puzzles, 7"),
        ("all__puzzle_identifiers.npy", holding([1]), "1 identifiers for 7"),
        ("all__puzzle_identifiers.npy", holding([8] * 7), "holds 8"),
    ],
)
def test_malformed_files_are_named(root, name, damage, message):
    damage(root / "train" / name)
    with pytest.raises(ValueError, match=f"{Path(name).name}.*{message}"):
        data.load(root, "train")


@pytest.mark.parametrize("field", ["inputs", "labels"])
@pytest.mark.parametrize("token", [-1, 12, 2**32 + 1])
def test_tokens_outside_the_vocabulary_never_reach_a_model(root, field, token):
    np.save(root / f"train/all__{field}.npy", np.full((21, 900), token))
    with pytest.raises(ValueError, match=f"{field} .* token {token}, but vocab_size is 12"):
        data.load(root, "train").training_batch(0, 4, 0)


@pytest.mark.parametrize(
    ("folder", "split", "message"),
    [
        (".", "valid", "no split 'valid'. Choose from train, test"),
        ("train", "train", "Name the folder above it"),
        ("..", "train", "has no folder train"),
        ("absent", "train", "is not a folder"),
    ],
)
def test_wrong_folders(root, folder, split, message):
    with pytest.raises(ValueError, match=message):
        data.load(root / folder, split)


def test_damage_anywhere_in_a_large_array_is_noticed(tmp_path):
    tokens = np.ones((257 * 2**10, 2**10), np.uint8)
    data.from_arrays(tmp_path / "large", train=(tokens[:2], tokens[:2]))
    folder = tmp_path / "large/train"
    np.save(path := folder / "all__inputs.npy", tokens)
    fields = {"sha256": _checksums.of_split({}, "", [path])}
    assert _checksums.changes(folder, fields, "", [path]) is None
    np.load(path, "r+")[256 : 256 + 512] = 0
    assert "all__inputs.npy has changed" in _checksums.changes(folder, fields, "", [path])
