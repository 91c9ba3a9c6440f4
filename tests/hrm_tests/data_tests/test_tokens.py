"""A task of one's own: from arrays or an .npz file to a dataset, and on to `solve`."""

import dataclasses
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import hrm
from hrm import data, tasks
from hrm.data import _checksums
from hrm.tasks.tokens import reader
from tests.hrm_tests import oracle
from tests.hrm_tests.models import CONFIG, command, config, random_weights, refusal

pytestmark = pytest.mark.unoptimised

INPUTS, LABELS = np.random.default_rng(0).integers(0, 6, (2, 40, 16))
PAIR = INPUTS, LABELS


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(split, folder="out"):
    [batch] = (dataset := data.load(folder, split)).test_batches(len(dataset))
    return np.stack([batch["inputs"], batch["labels"]])


def rows(pair):
    return sorted(np.hstack(pair).tolist())


def test_arrays_are_stored_as_they_are_with_their_zeros():
    labels = np.where(INPUTS == 3, data.IGNORED, LABELS)
    summary = data.from_arrays("out", (INPUTS, labels), test=(INPUTS[:2], LABELS[:2] * 100))
    assert "40 train, 0 valid, 2 test" in summary
    assert "The label 0 is learned" in summary
    assert "Inputs of test that train has too, which flatter its scores: 2." in summary
    np.testing.assert_array_equal(stored("train"), [INPUTS, labels])
    np.testing.assert_array_equal(stored("test"), [INPUTS[:2], LABELS[:2] * 100])
    description = data.load("out", "train").description
    assert (description.task, description.vocab_size, description.seq_len) == ("tokens", 501, 16)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x.reshape(40, 4, 4),
        *(lambda x, dtype=dtype: x.astype(dtype) for dtype in (bool, "u1", "i1", ">i4", "u8")),
    ],
)
def test_any_form_of_integers_gives_the_same_dataset(form):
    data.from_arrays("out", train=(form(INPUTS % 2), form(LABELS % 2)))
    np.testing.assert_array_equal(stored("train"), [INPUTS % 2, LABELS % 2])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([INPUTS], r"Got a ndarray as train. Pass \(inputs, labels\)"),
        ([None, PAIR], "Got a NoneType as train"),
        ([(INPUTS / 2, LABELS)], r"In train, the inputs are float64.*astype\(int\)"),
        ([([[1], [1, 2]], LABELS)], "rows of several lengths"),
        ([(INPUTS, LABELS[:, 0])], r"labels have the shape \(40,\)"),
        ([PAIR, (INPUTS[:0], LABELS[:0])], r"In valid, the inputs have the shape \(0, 16\)"),
        ([(INPUTS, LABELS[:, :3])], "pad them to one shape"),
        ([([[0], [0]], [[0], [-1]])], "labels of row 1 hold -1.*as -100"),
        ([([[-100]], [[0]])], "inputs of row 0 hold -100"),
        ([([[2**16]], [[0]])], "hold 65536.*at most 32,767"),
        ([([[1]], [[-100]])], "Every label of train is -100"),
        ([PAIR, ([[1]], [[1]])], "'train': 16, 'valid': 1"),
    ],
)
def test_a_mistake_in_arrays_is_named(splits, message):
    with pytest.raises(ValueError, match=message):
        data.from_arrays("out", *splits)
    assert not os.listdir()


def test_a_build_that_fails_leaves_the_old_dataset_whole(monkeypatch):
    def of_split(*_):
        raise OSError("No space left on device")

    data.from_arrays("out", PAIR)
    np.savez("a.npz", inputs=LABELS, labels=INPUTS)
    with pytest.raises(ValueError, match="already holds a dataset"):
        data.from_arrays("out", PAIR[::-1])
    with monkeypatch.context() as patch:
        patch.setattr(_checksums, "of_split", of_split)
        with pytest.raises(OSError, match="unchanged"):
            data.from_arrays("out", PAIR[::-1], overwrite=True)
        assert "unchanged" in refusal("data", "--input=a.npz", "--out=out", "--overwrite")
    np.testing.assert_array_equal(stored("train"), PAIR)
    assert sorted(os.listdir()) == ["a.npz", "out"]


def test_an_npz_is_split_with_every_row_kept_and_no_input_shared():
    twice = np.vstack([INPUTS, INPUTS]), np.vstack([LABELS, INPUTS])
    np.savez_compressed("a.npz", inputs=twice[0], labels=twice[1], notes=np.array([{}]))
    command("data", "--input=a.npz", "--out=out")
    splits = [stored(split) for split in ("train", "valid", "test")]
    assert [split.shape[1] for split in splits] == [64, 8, 8]
    assert [len(np.unique(split[0], axis=0)) for split in splits] == [32, 4, 4]
    assert rows(np.concatenate(splits, axis=1)) == rows(twice)


def test_a_test_file_is_held_out():
    np.savez("a.npz", inputs=INPUTS[:30], labels=LABELS[:30])
    np.savez("b.npz", inputs=INPUTS[25:], labels=LABELS[25:])
    assert "kept there only: 5." in data.build(
        "out", input="a.npz", test_input="b.npz", valid_count=0
    )
    np.testing.assert_array_equal(stored("train"), [INPUTS[:25], LABELS[:25]])
    np.testing.assert_array_equal(stored("test"), [INPUTS[25:], LABELS[25:]])
    argv = "data", "--input=a.npz", "--out=more"
    assert "30 usable puzzles, too few" in refusal(*argv, "--count=29")
    assert "no symmetries" in refusal(*argv, "--augment=1")


def npz(**arrays):
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


GOOD = npz(inputs=INPUTS, labels=LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npz(x=INPUTS, y=LABELS), "has no array 'inputs', but has ['x', 'y']"),
        (npz(inputs=INPUTS, labels=LABELS * 1.0), "In a.npz, the labels are float64"),
        (GOOD[:-100], "is not an .npz file, or is cut short"),
        (GOOD[:500] + b"\xff" + GOOD[501:], "inputs.npy is damaged"),
        (b"1 2 3", "is not an .npz file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=range(6),
)
def test_a_mistake_in_a_file_is_named(content, message):
    Path("a.npz").write_bytes(content)
    assert message in refusal("data", "--input=a.npz", "--out=out")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_an_npz_is_never_unpickled():
    np.savez("a.npz", inputs=np.array([MakesAFolder()]), labels=LABELS)
    assert "holds pickled objects" in refusal("data", "--input=a.npz", "--out=out")
    assert os.listdir() == ["a.npz"]


def test_an_npz_over_the_limit_is_refused_before_it_is_unpacked(monkeypatch):
    Path("a.npz").write_bytes(GOOD)
    monkeypatch.setattr(reader, "MAX_UNPACKED_BYTES", 10_000)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    assert "unpacks to 10,496 bytes" in refusal("data", "--input=a.npz", "--out=out")


@pytest.mark.parametrize(
    "content",
    [
        b"0 1 2\n3 4 5\n",
        b"\xef\xbb\xbfa,b,c\r\n0,1,2\r\n\r\n3,4,5 # Last\r\n",
        b"[[0, 1, 2],\n [3, 4, 5]]",
        npz(inputs=np.arange(6).reshape(2, 3)),
    ],
    ids=range(4),
)
def test_rows_for_solve_as_people_save_them(content):
    assert [q.inputs for q in tasks.find(None).read(content, "p")] == [b"\0\1\2", b"\3\4\5"]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"vocab_size": 257}, "over 256"), ({"num_puzzle_identifiers": 2}, "puzzle identifiers")],
)
def test_solve_refuses_a_model_that_needs_more_than_bytes(sizes, message):
    data.from_arrays("out", PAIR)
    description = dataclasses.replace(data.load("out", "train").description, **sizes)
    params = hrm.from_state_dict(random_weights(config(**sizes)), config(**sizes))
    hrm.save_checkpoint("own", params, config(**sizes), description)
    assert message in refusal("solve", "--checkpoint=own")


def test_solve_answers_rows_of_tokens(capsys):
    data.from_arrays("out", PAIR)
    weights, states = random_weights(CONFIG), None
    weights["q_head.bias"] -= 100
    description = data.load("out", "train").description
    hrm.save_checkpoint("own", hrm.from_state_dict(weights, CONFIG), CONFIG, description)
    for _ in range(3):
        states, logits, _ = oracle.segment(weights, CONFIG, INPUTS[:1] % 3, [0], states)
    np.savetxt("p", INPUTS[:1] % 3)
    command("solve", "--checkpoint=own", "p")
    answer = " ".join(map(str, logits.argmax(-1)[0]))
    assert capsys.readouterr().out == f"# p, line 1: 3 steps\n{answer}\n\n# Answered 1 of 1.\n"
    for row, message in [
        ("6 " * 16, "tokens 0 to 6) of 16 cells, but the model reads 16 cells, with a vocabulary"),
        ("1 2", "of 2 cells"),
        ("1 -2", "it holds the token -2"),
        ("#N/A,2", "'#N/A' is no token"),
        ("1 2.5", "'2.5' is no token"),
        ("", "holds no tokens"),
    ]:
        Path("p").write_text(row)
        assert message in refusal("solve", "--checkpoint=own", "p")
