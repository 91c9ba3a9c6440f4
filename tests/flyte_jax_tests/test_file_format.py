"""Stored files: those of every version open, and damaged ones say what is wrong."""

import gzip
import json
import math
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import flyte_jax as fj
from tests.flyte_jax_tests.storage_helpers import (
    VERSION_1,
    assert_identical,
    normal,
    read_raw,
    rewrite_manifest,
    write_raw,
)

TREE = {"w": np.arange(4, dtype=np.float32), "n": np.arange(4, dtype=np.int32), "step": 7}

# Pi, cut to each format. Bytes keep the expected values independent of today's planes.
PI = {
    "flyte16": "4940",
    "flyte24": "0f4940",
    "flyte40": "54fb210940",
    "flyte48": "4454fb210940",
    "flyte56": "2d4454fb210940",
}


@pytest.fixture
def path(tmp_path):
    fj.save(tmp_path / "tree.safetensors", TREE)
    return tmp_path / "tree.safetensors"


def test_a_version_1_file_opens_whole(x64):
    """Users hold files like this one. Never write it again: add a file for each new version."""
    tree = fj.load(VERSION_1)
    flytes = tree.pop("flytes")
    chex.assert_equal({w.format.name: fj.to_bytes(w).hex() for w in flytes}, PI)
    chex.assert_equal([w.shape for w in flytes], [(1,)] * 5)
    # The second value's `hi` is rounded up, so its `lo` is negative.
    matrix = np.float32([[1 + 2**-15, 2 - 2**-15, -0.0], [np.inf, np.nan, 2**-140]])
    assert_identical(fj.decode(tree.pop("matrix")), matrix)
    expected = {
        "arrays": (
            np.array([True, False]),
            np.array(2**53 + 1),
            np.zeros((0, 2), np.float32),
            np.array([0.5, -3], jnp.bfloat16),
            np.array([0.5, -3], jnp.float8_e4m3fn),
            np.array([-8, 7], jnp.int4),
            np.array([1 + 2j]),
        ),
        "key": jax.random.wrap_key_data(np.uint32([1, 2]), impl="threefry2x32"),
        "scalars": [None, True, 7, 0.1, -math.inf, "text"],
        "a/b%é": {0: np.uint8([1]), 5: {}},
    }
    assert_identical(tree, expected)


def test_a_file_cut_anywhere_is_truncated(path):
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"tree\.safetensors is truncated.*download it again"):
            fj.load(path)


def test_extra_bytes_are_noticed(path):
    path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(ValueError, match=r"corrupt.*not fully covered"):
        fj.load(path)


def test_a_flipped_bit_in_any_byte_is_noticed(path):
    content = path.read_bytes()
    for position, bit in enumerate(np.random.default_rng(0).integers(8, size=len(content))):
        damaged = bytearray(content)
        damaged[position] ^= 1 << bit
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"tree\.safetensors (is|has) "):
            fj.load(path)


def test_a_damaged_tensor_is_named(path):
    path.write_bytes(path.read_bytes().replace(TREE["w"].tobytes(), bytes(16)))
    with pytest.raises(ValueError, match="corrupt: tensor '/w' does not match its checksum"):
        fj.load(path)


@pytest.mark.parametrize("change", [{"dtype": "I32"}, {"shape": [2, 2]}], ids=str)
def test_a_header_that_reinterprets_a_tensor_is_noticed(path, change):
    header, data = read_raw(path)
    header["/w"] |= change
    write_raw(path, header, data)
    with pytest.raises(ValueError, match="corrupt: tensor '/w'"):
        fj.load(path)


def test_a_header_that_another_program_wrote_again_still_opens(path):
    header, data = read_raw(path)
    header["__metadata__"]["format"] = "pt"
    write_raw(path, header, data, indent=2, sort_keys=True)
    assert_identical(fj.load(path), TREE)


def test_a_newer_file_asks_for_an_upgrade(path):
    safetensors.numpy.save_file({}, path, {"flyte_jax": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match=r"version 2, which is newer .* 1 .*Upgrade flyte-jax"):
        fj.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors.numpy.save({"w": normal(2)}), "ordinary safetensors file.*convert"),
        (b"PK\x03\x04" + bytes(30), "starts with b'PK.*archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b'{\n  "weight_map": {}\n}', "starts with .*weight_map"),
        (gzip.compress(b"weights"), "not a safetensors file.*Unpack it"),
        (pickle.dumps(TREE), "not a safetensors file"),
        ((2**40).to_bytes(8, "little") + b"{}", "corrupt.*header too large"),
        (safetensors.numpy.save({}, {"flyte_jax": "[" * 100_000}), "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_foreign_file_is_named_for_what_it_is(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        fj.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "1"}, "incomplete"),
        ({"tensors": None}, "incomplete"),
        ({"tensors": {}}, "lists '/n'"),
        ({"tree": {"array": "/missing"}}, "missing or used twice"),
        ({"tree": {"list": [{"array": "/w"}] * 2}}, "missing or used twice"),
        ({"tree": {"flyte": "flyte24", "planes": ["/w", "/n"]}}, "invalid entry"),
        ({"tree": {"flyte": "flyte12", "planes": []}}, "invalid entry"),
        ({"tree": {"key": "/n", "impl": "rbg"}}, "invalid entry"),
        ({"tree": {"dict": [["a", 1], ["a", 2]]}}, "invalid entry"),
        ({"tree": {"dict": [[[], 1]]}}, "invalid entry"),
        ({"tree": {"float": "one"}}, "invalid entry"),
        ({"tree": json.loads('{"list":[' * 101 + "0" + "]}" * 101)}, "more than 100 deep"),
    ],
)
def test_a_manifest_that_breaks_the_layout_is_corrupt(path, change, message):
    rewrite_manifest(path, **change)
    with pytest.raises(ValueError, match=f"is corrupt: .*{message}"):
        fj.load(path)


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        fj.load(tmp_path / "missing")
    with pytest.raises(ValueError, match="is a folder"):
        fj.load(tmp_path)
