"""What `save` keeps and refuses, and flytes in Orbax."""

import ast
import collections
import os
import resource
import stat

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import flyte_jax as fj
from tests.flyte_jax_tests.storage_helpers import assert_identical, normal
from tests.test_docs import ROOT, examples

FORMATS = ["flyte16", "flyte24", "flyte40", "flyte48", "flyte56"]
DTYPES = [
    *("bool", "complex64", "complex128", "bfloat16", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (1, 2, 4, 8, 16, 32, 64)),
    *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3"),
    *("float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def round_trip(path, tree):
    fj.save(path, tree)
    return fj.load(path)


def row_sharding():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_keeps_its_bits(path, format):
    x = normal(4, 3, dtype=np.float64)
    x[:2] = [[np.nan, np.inf, -np.inf], [-0.0, 1e-40, 1e-310]]
    with jax.enable_x64(True):
        tree = {"w": fj.encode(x, format)}
    assert_identical(round_trip(path, tree), tree)  # Planes need no 64-bit mode.


def test_containers_and_scalars_keep_their_types(path):
    w = fj.encode(normal(4, 3), fj.flyte24)
    tree = {
        "layers": [{"w": w, "tied": w, "b": normal(3)}, [w.T, (w[0, 0], w[:0])]],
        "empty": [{}, [], ()],
        "by_number": {3: "three", -1: None},
        "scalars": [True, 1, 1.0, 2**70, 0.1, -0.0, float("nan"), float("-inf"), "1", "NaN"],
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))],
        "lookalike": {"array": "/layers/0/b", "float": "1"},
    }
    loaded = round_trip(path, tree)
    assert_identical(loaded, tree)
    chex.assert_equal(list(loaded), list(tree))
    assert isinstance(loaded["layers"][0]["b"], jax.Array)


@pytest.mark.parametrize("tree", [{}, None, np.float32(2), np.arange(3, dtype=np.int8)], ids=repr)
def test_the_root_can_be_anything(path, tree):
    assert_identical(round_trip(path, tree), tree)


def test_any_string_is_a_key(path):
    keys = ["", "/", "a", "a/a", "a%2Fa", "a.a", "0", "__metadata__", "flyte_jax", 'q"\\', "\0\n"]
    keys += ["é", "e\u0301", "重み", "🙂", "\udcff", "%DCFF", "k" * 5000]
    tree = {key: {"": np.int32(i), "a": np.int32(-i), "text": key} for i, key in enumerate(keys)}
    tree |= {"w": fj.encode(normal(4, 3), fj.flyte24), "w/hi": normal(2), "a/": normal(3)}
    assert_identical(round_trip(path, tree), tree)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_survives(path, dtype):
    x = np.arange(1, 7).reshape(2, 3).astype(dtype)
    tree = [x, x.T, x[1, 1], x[:0]]
    with jax.default_device(jax.devices("cpu")[0]):  # Not every device has the narrowest types.
        assert_identical(round_trip(path, tree), tree)


def test_64_bit_arrays_reach_the_device_in_64_bit_mode(path, x64):
    loaded = round_trip(path, np.array([2**53 + 1]))
    assert isinstance(loaded, jax.Array)
    chex.assert_equal(loaded.tolist(), [2**53 + 1])


def test_every_memory_order_survives(path):
    x = normal(4, 5, 6)
    views = [np.asfortranarray(x), x.swapaxes(0, 1), x[::-1, ::2], np.broadcast_to(x[0], x.shape)]
    views += [np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)]
    assert_identical(round_trip(path, views), views)
    assert_identical(round_trip(path, x.astype(">f4")), x)

    w = jax.device_get(fj.encode(normal(4, 3), fj.flyte24))
    transposed = jax.tree.map(np.transpose, w)
    assert_identical(round_trip(path, transposed), transposed)


def test_a_sharded_flyte_is_saved_whole_and_loads_on_the_default_device(path):
    w, device = fj.encode(normal(4, 3), fj.flyte24), jax.devices("cpu")[2]
    with jax.default_device(device):
        loaded = round_trip(path, jax.device_put(w, row_sharding()))
    assert_identical(loaded, w)
    chex.assert_equal([plane.device for plane in jax.tree.leaves(loaded)], [device] * 2)


def test_the_safetensors_library_reads_the_planes(path):
    fj.save(path, {"a/b": [fj.encode(np.float32([1 + 2**-15]), fj.flyte24)]})
    expected = {"/a%2Fb/0/hi": np.ones(1, jnp.bfloat16), "/a%2Fb/0/lo": np.ones(1, np.int8)}
    assert_identical(safetensors.numpy.load_file(path), expected)


def test_equal_trees_give_equal_files(path):
    def content():
        fj.save(path, {"a": normal(2), "b": normal(3), "step": 1})
        return path.read_bytes()

    chex.assert_equal(len({content() for _ in range(8)}), 1)


def cyclic():
    tree = []
    tree.append(tree)
    return tree


@pytest.mark.parametrize(
    ("leaf", "error", "message"),
    [
        (object(), TypeError, r"tree\['x'\]\[0\], of type object"),
        (len, TypeError, "neither an array nor a pytree"),
        (np.ma.masked_array([1], mask=[True]), TypeError, "MaskedArray"),
        (np.array([None]), TypeError, "array of type object"),
        (np.array(["text"]), TypeError, "array of type <U4"),
        ({1: 0, "1": 0}, TypeError, r"\[1, '1'\].*all str or all int"),
        ({1.5: 0}, TypeError, r"\[1.5\]"),
        ({"\ud83d\ude42": 0}, ValueError, "two surrogates"),
        (cyclic(), ValueError, "contains itself"),
        (fj.FlyteArray(fj.flyte24, [np.ones(2), np.ones(2)]), TypeError, "float64.*decode_tree"),
        (fj.FlyteArray(fj.flyte40, [np.uint32([1]), np.uint8([])]), ValueError, "shapes="),
    ],
)
def test_what_would_not_come_back_is_refused(path, leaf, error, message):
    fj.save(path, "old")
    with pytest.raises(error, match=message):
        fj.save(path, {"w": normal(2), "x": [leaf]})
    chex.assert_equal(fj.load(path), "old")


def test_the_deepest_tree_that_saves_also_loads(path):
    tree = normal(2)
    for _ in range(100):
        tree = {"a": tree}
    assert_identical(round_trip(path, tree), tree)
    with pytest.raises(ValueError, match="more than 100 deep"):
        fj.save(path, [tree])


def test_a_header_that_could_not_be_read_is_not_written(path):
    with pytest.raises(ValueError, match="limit of 100,000,000 bytes"):
        fj.save(path, "\0" * 15_000_000)  # Each takes seven bytes, once escaped twice.
    assert not list(path.parent.iterdir())


def test_a_write_that_fails_halfway_leaves_the_old_file(path):
    fj.save(path, "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))  # As a full disk would.
    try:
        with pytest.raises(OSError, match=r"tree\.safetensors, which is unchanged"):
            fj.save(path, np.zeros(2**23, np.uint8))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    chex.assert_equal(fj.load(path), "old")
    chex.assert_equal(list(path.parent.iterdir()), [path])


def test_the_old_file_stays_until_the_new_one_is_on_disk(path, monkeypatch):
    def interrupt(descriptor):
        chex.assert_equal(fj.load(path), "old")
        raise KeyboardInterrupt

    fj.save(path, "old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fj.save(path, "new")
    chex.assert_equal(fj.load(path), "old")
    chex.assert_equal(list(path.parent.iterdir()), [path])


def test_loaded_arrays_do_not_depend_on_the_file(path):
    loaded = round_trip(path, normal(1024))
    path.write_bytes(bytes(path.stat().st_size))
    assert_identical(loaded, normal(1024))


def test_modes_and_links_are_as_after_an_ordinary_write(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest é")
    ordinary.touch()
    fj.save(path, "old")
    chex.assert_equal(path.stat().st_mode, ordinary.stat().st_mode)

    path.chmod(0o640)
    link.symlink_to(path)
    fj.save(str(link), "new")
    assert link.is_symlink()
    chex.assert_equal((fj.load(path), stat.S_IMODE(path.stat().st_mode)), ("new", 0o640))


def test_a_path_that_cannot_be_written_is_explained(path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"no folder .*missing"):
        fj.save(path.parent / "missing" / path.name, 1)
    with pytest.raises(ValueError, match="is a folder"):
        fj.save(path.parent, 1)

    fj.save(path, "old")
    monkeypatch.setattr(os, "access", lambda name, mode: name != path)  # Modes do not bind root.
    with pytest.raises(PermissionError, match=r"tree\.safetensors is read-only"):
        fj.save(path, "new")


def test_orbax_round_trips_every_format_and_an_optimiser_state(tmp_path, x64):
    weights = {format: fj.encode(normal(4, 3, dtype=np.float64), format) for format in FORMATS}
    adam = fj.compress_state(optax.adam(1e-3), fj.flyte16, key=jax.random.key(0))
    tree = {"weights": weights, "more": [jnp.ones(2)], "state": adam.init(weights["flyte24"])}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "step", jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
        )
    assert_identical(restored, tree)


@pytest.fixture(scope="module")
def documented_restore():
    page = ast.parse(examples(ROOT / "docs" / "guides" / "checkpoints.md"))
    page.body = [node for node in page.body if isinstance(node, ast.FunctionDef)]
    names = {"jax": jax, "fj": fj, "ocp": ocp}
    exec(compile(page, "checkpoints.md", "exec"), names)
    return names["restore"]


@pytest.mark.parametrize("saved", FORMATS)
def test_the_documented_orbax_route_checks_the_format(documented_restore, tmp_path, saved, x64):
    def tree(format):
        w = fj.encode(normal(3, dtype=np.float64), format)
        return {"w": [w], "state": optax.TraceState(w), "key": jax.random.key(0), "step": 7}

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree(saved))
    assert_identical(documented_restore(tmp_path / "step", tree(saved)), tree(saved))
    for other in set(FORMATS) - {saved}:
        with pytest.raises(ValueError, match=r"other formats|do not match"):
            documented_restore(tmp_path / "step", tree(other))


def test_orbax_restores_into_shards(tmp_path):
    tree = {"w": fj.encode(normal(4, 3), fj.flyte24)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.device_put(tree, row_sharding()))
    assert_identical(restored, tree)
    chex.assert_equal([leaf.sharding for leaf in jax.tree.leaves(restored)], [row_sharding()] * 2)


def test_a_whole_training_state_comes_back_in_the_structure_of_like(path):
    optimizer = fj.compress_state(optax.adamw(1e-3), fj.flyte16, key=jax.random.key(0))

    def fresh(seed):
        model = fj.encode_tree(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)), fj.flyte24)
        state = optimizer.init(eqx.filter(fj.decode_tree(model), eqx.is_array))
        others = collections.OrderedDict(step=seed, key=jax.random.key(seed))
        return model, state._replace(step=state.step + seed), others

    fj.save(path, state := fresh(1))
    assert_identical(fj.load(path, like=fresh(0)), state)
    assert_identical(fj.load(path)[1]["inner"][0]["count"], state[1].inner[0].count)
    fj.save(path, state[1])
    assert_identical(fj.load(path, like=jax.eval_shape(lambda: state[1])), state[1])


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": normal(2), "b": 0, "c": 0}, "`like` has the leaf 'c'"),
        ({"w": normal(2)}, "has the leaf 'b', but `like` does not"),
        ({"w": normal(3), "b": 0}, r"'w' has shape \(2,\) in .*, but \(3,\)"),
    ],
)
def test_a_like_that_does_not_fit_is_refused(path, like, message):
    fj.save(path, {"w": normal(2), "b": 1})
    with pytest.raises(ValueError, match=message):
        fj.load(path, like=like)
