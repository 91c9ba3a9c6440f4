"""Ordinary checkpoints in Hugging Face folders, for `fj.load` and the command line."""

import json
import os
import re
import resource
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from safetensors.numpy import save_file

import flyte_jax as fj
from flyte_jax.__main__ import main
from flyte_jax._files.tensor_file import DTYPES
from flyte_jax._files.tensor_stream import TensorStream, stream_tensors
from tests import oracle
from tests.flyte_jax_tests.storage_helpers import assert_identical, normal

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = Path("model/model.safetensors.index.json")
SHARDS = {
    FIRST: {"h.0.w": normal(300, 301), "h.0.ids": np.arange(3), "wte[0]": normal(2, 3, seed=1)},
    SECOND: {"h.1.w": normal(4, seed=2), "h.1.half": normal(4, dtype=jnp.bfloat16)},
}
TENSORS = SHARDS[FIRST] | SHARDS[SECOND]
WEIGHT_MAP = {name: shard for shard, tensors in SHARDS.items() for name in tensors}


def write_index(weight_map):
    INDEX.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    INDEX.parent.mkdir()
    for shard, tensors in SHARDS.items():
        save_file(tensors, INDEX.with_name(shard), {"format": "pt"})
    write_index(WEIGHT_MAP)
    INDEX.with_name("config.json").write_text("{}")


def assert_holds(tree, names, widened=True):
    """Expects those tensors, with floats as flyte24. Only `load` widens the 16-bit ones."""
    chex.assert_equal(list(tree), sorted(names))
    for name in names:
        if TENSORS[name].dtype == np.float32 or (widened and name == "h.1.half"):
            assert tree[name].format == fj.flyte24
            oracle.assert_identical(
                fj.decode(tree[name]), oracle.round_to(np.float32(TENSORS[name]), "flyte24")
            )
        else:
            assert_identical(tree[name], TENSORS[name])


def assert_refused(message, source="model", error=ValueError):
    """Expects the same message from `load` and `convert`, and no output."""
    before = set(Path().rglob("*"))
    with pytest.raises(error, match=message):
        fj.load(source, fj.flyte24)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(["convert", str(source), "out"])
    chex.assert_equal(set(Path().rglob("*")), before)


def test_shards_give_what_one_file_gives(capsys):
    Path("whole").mkdir()
    save_file(TENSORS, "whole/model.safetensors", {"format": "pt"})
    outputs = set()
    for source in "model", str(INDEX), "whole", "whole/model.safetensors":
        assert_holds(fj.load(source, format="flyte24"), TENSORS)
        assert "%|" in capsys.readouterr().err
        main(["convert", source, "out", "--overwrite"])
        main(["inspect", source])
        assert capsys.readouterr().out.count("h.1.half") == 2
        outputs.add(Path("out").read_bytes())
    assert len(outputs) == 1
    assert_holds(fj.load("out"), TENSORS, widened=False)
    assert_holds(fj.load("out", fj.flyte24), TENSORS)
    assert isinstance(jax.tree.leaves(fj.load("model", fj.flyte24)["h.0.w"])[0], jax.Array)


def test_the_links_of_the_hugging_face_cache_are_followed():
    Path("snapshot").mkdir()
    for file in INDEX.parent.iterdir():
        Path("snapshot", file.name).symlink_to(".." / file)
    assert_holds(fj.load("snapshot", fj.flyte24), TENSORS)


def test_a_folder_may_name_its_weights_otherwise():
    INDEX.rename(INDEX.with_name("diffusion_pytorch_model.safetensors.index.json"))
    save_file({"other": normal(1)}, "model/consolidated.safetensors")
    assert_holds(fj.load("model", fj.flyte24), TENSORS)
    Path("one").mkdir()
    save_file(SHARDS[SECOND], "one/adapter_model.safetensors")
    Path("one/._adapter_model.safetensors").touch()  # macOS leaves these on other file systems.
    assert_holds(fj.load("one", fj.flyte24), SHARDS[SECOND])
    save_file({}, "one/vae.safetensors")
    assert_refused("several checkpoints, such as adapter_model.safetensors and vae", "one")


def test_the_index_may_be_a_variants():
    INDEX.rename(INDEX.with_name("model.safetensors.index.fp32.json"))
    assert_holds(fj.load("model", fj.flyte24), TENSORS)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        (WEIGHT_MAP | {"lm_head.weight": SECOND}, r"1 tensor .* no shard holds.*lm_head\.weight"),
        (
            {k: v for k, v in WEIGHT_MAP.items() if k != "h.0.ids"},
            r"1 tensor .* not list.*h\.0\.ids",
        ),
    ],
    ids=["tied", "unlisted"],
)
def test_what_the_index_and_the_shards_disagree_on_is_skipped_and_named(
    weight_map, message, capsys
):
    write_index(weight_map)
    with pytest.warns(UserWarning, match=message):
        assert_holds(fj.load("model", fj.flyte24), weight_map.keys() & TENSORS.keys())
    main(["convert", "model", "out"])
    assert re.search(message, capsys.readouterr().out)


def test_one_shard_says_what_the_others_hold(capsys):
    main(["convert", f"model/{SECOND}", "out"])
    assert "Left out 3 of 5 tensors" in capsys.readouterr().out
    INDEX.unlink()
    with pytest.warns(UserWarning, match="is one of 2"):
        fj.load(f"model/{SECOND}", fj.flyte24)


def test_convert_never_replaces_a_racing_output_or_writes_into_its_input(monkeypatch):
    with pytest.raises(SystemExit, match="is inside the input"):
        main(["convert", "model", "model/out.safetensors"])
    monkeypatch.setattr(TensorStream, "add", lambda *_: Path("out").write_text("another"))
    with pytest.raises(SystemExit, match="exists already"):
        main(["convert", "model", "out"])
    assert Path("out").read_text() == "another"


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_16_bit_weights_come_back_as_flytes_that_small_updates_move(dtype):
    save_file({"w": np.ones(4096, dtype), "scale": np.ones((), dtype)}, "half")
    params = fj.load("half", fj.flyte24)
    assert params["scale"].dtype == dtype
    moved = fj.apply_updates(params["w"], jnp.full(4096, 1e-5), key=jax.random.key(0))
    np.testing.assert_allclose(np.float64(fj.decode(moved)).mean() - 1, 1e-5, rtol=0.1)


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        ({"include": ["h.1.*"]}, ["h.1.w", "h.1.half"]),
        ({"include": ["*.w", "wte[0]"], "exclude": ["h.0*"]}, ["h.1.w", "wte[0]"]),
        ({"exclude": ["h.?.w", "*s"]}, ["h.1.half", "wte[0]"]),
    ],
)
def test_patterns_choose_the_tensors(patterns, names, capsys):
    flags = [f"--{option}={text}" for option, texts in patterns.items() for text in texts]
    main(["convert", "model", "some", *flags])
    assert f"Left out {5 - len(names)} of 5 tensors" in capsys.readouterr().out
    main(["convert", "model", "all"])
    assert_holds(fj.load("some"), names, widened=False)
    assert_holds(fj.load("all", **patterns), names, widened=False)
    assert_holds(fj.load("model", fj.flyte24, **patterns), names)
    for source in "model", "all":
        capsys.readouterr()
        main(["inspect", source, *flags])
        rows = capsys.readouterr().out.partition("\ntotal")[0].splitlines()[1:]
        chex.assert_equal([row.split()[0] for row in rows], sorted(names))


def test_a_pattern_that_chooses_nothing_is_a_mistake():
    with pytest.raises(ValueError, match=r"exclude pattern 'h\.0' matches no tensor.*'h\.0\.ids'"):
        fj.load("model", fj.flyte24, exclude="h.0")
    with pytest.raises(ValueError, match="No tensor is left"):
        fj.load("model", fj.flyte24, include="h.0.*", exclude="h.*")
    with pytest.raises(TypeError, match="include=3"):
        fj.load("model", fj.flyte24, include=3)


def test_a_saved_tree_takes_a_format_and_patterns():
    x, key = normal(3), jax.random.key(0)
    w, mask = fj.encode(x, fj.flyte24), np.float32([np.finfo(np.float32).min])
    fj.save("tree", {"z": [w, x, x], "key": key, "mask": mask, "a": {"b": x}, "step": 7})
    tree = fj.load("tree", fj.flyte16, exclude=["z.2", "a.b"])
    rounded = [w.astype(fj.flyte16), fj.encode(x, fj.flyte16), None]
    assert_identical(tree, {"z": rounded, "key": key, "mask": mask, "a": {}, "step": 7})
    chex.assert_equal(list(tree), ["z", "key", "mask", "a", "step"])
    assert [x.format for x in fj.load("tree", fj.flyte40)["z"]] == [w.format, *[fj.flyte40] * 2]


def test_a_missing_shard_is_named_if_it_is_needed():
    INDEX.with_name(SECOND).unlink()
    assert_refused(f"{SECOND} is missing", error=FileNotFoundError)
    assert_holds(fj.load("model", fj.flyte24, exclude="h.1.*"), SHARDS[FIRST])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors.numpy.save(SHARDS[SECOND])[:-1], "is truncated"),
        (b"", "is truncated"),
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            ".*not a safetensors file.*starts with b.version https.*lfs pull",
        ),
        (safetensors.numpy.save({"other": normal(4)}), "lacks tensor 'h.1.half'"),
        (safetensors.numpy.save({}, {"flyte_jax": ""}), "is a flyte-jax file already"),
    ],
    ids=lambda value: value if isinstance(value, str) else "shard",
)
def test_a_damaged_shard_is_named(content, message):
    INDEX.with_name(SECOND).write_bytes(content)
    assert_refused(f"{SECOND} {message}")


@pytest.mark.parametrize("shard", ["../x", "{}/x", "a/../../x", "..\\x", "C:x", "..", "", "\0", 1])
def test_an_index_names_only_files_in_its_folder(shard, tmp_path):
    save_file(SHARDS[SECOND], "x")
    shard = shard.format(tmp_path) if isinstance(shard, str) else shard
    write_index(WEIGHT_MAP | dict.fromkeys(SHARDS[SECOND], shard))
    assert_refused("tensor 'h.1.w' in .* not the name of a file in its own folder")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"weight_map": {', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\xff", "not valid JSON"),
        (b"<!DOCTYPE html>", "not valid JSON.*DOCTYPE.*web page"),
        (b'{"weight_map": {}}', "not an index of shards"),
        (b"[]", "not an index of shards"),
    ],
    ids=lambda value: value if isinstance(value, str) else "index",
)
def test_a_damaged_index_is_named(content, message):
    INDEX.write_bytes(content)
    assert_refused(f"{INDEX.name} is {message}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_opens(encoding):
    weight_map = {name: f"./{shard}" for name, shard in WEIGHT_MAP.items()}
    INDEX.write_text(json.dumps({"weight_map": weight_map}, indent=2), encoding, newline="\r\n")
    assert_holds(fj.load(INDEX.rename("model/INDEX.JSON"), fj.flyte24), TENSORS)


def test_a_folder_without_weights_says_what_it_lacks():
    os.truncate(INDEX, 100_000_001)
    assert_refused("the limit for an index is 100,000,000")
    INDEX.unlink()
    assert_refused(f"the shard {FIRST}, but no {INDEX.name}")
    assert_refused("is a folder with no .safetensors file", ".")
    assert_refused("config.json is not an index", "model/config.json")
    with pytest.raises(ValueError, match=r"is a folder.*format=fj\.flyte24"):
        fj.load("model")


@pytest.mark.parametrize("name", [SECOND, INDEX.name])
def test_no_file_of_the_checkpoint_is_overwritten(name):
    with pytest.raises(SystemExit, match="is inside the input"):
        main(["convert", "model", f"model/{name}", "--overwrite", "--include=h.0.*"])


def test_a_conversion_that_fails_halfway_leaves_the_old_output():
    Path("out").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))  # As a full disk would.
    try:
        for i in range(2):
            save_file({f"{i}": np.zeros(3 * 2**20, np.uint8)}, f"model/{i}")
        write_index({"0": "0", "1": "1"})
        with pytest.raises(SystemExit, match="Could not write out, which is unchanged"):
            main(["convert", "model", "out", "--overwrite"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    chex.assert_equal((sorted(os.listdir()), Path("out").read_text()), (["model", "out"], "old"))


def test_a_streamed_file_is_what_the_library_writes():
    tensors = {code: np.arange(1, 4).astype(dtype) for code, dtype in DTYPES.items()}
    tensors |= {'é\n\x1b"': normal(), "none": normal(0, 2), "large": normal(2**18 + 1)}
    tensors = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    with stream_tensors("out") as output:
        for name, tensor in tensors.items():
            output.add(name, tensor)
        output.metadata = {"format": "pt"}
    assert Path("out").read_bytes() == safetensors.numpy.save(tensors, {"format": "pt"})
