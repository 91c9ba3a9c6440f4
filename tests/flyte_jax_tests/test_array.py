"""`FlyteArray` as an array and as a pytree."""

import copy
import operator
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from tests import oracle
from tests.nnx import import_nnx
from tests.oracle import assert_identical

pytestmark = pytest.mark.unoptimised

X = np.random.default_rng(0).normal(size=(4, 3, 2))
VALUES = oracle.round_to(X, fj.flyte24)

MOVES = {
    "T": lambda w: w.T,
    "mT": lambda w: w.mT,
    "matrix T": lambda w: w[1].T,
    "transpose": lambda w: w.transpose(),
    "transpose by axes": lambda w: w.transpose(1, -1, 0),
    "transpose by tuple": lambda w: w.transpose((0, 2, 1)),
    "transpose a vector": lambda w: w[0, 0].transpose(None),
    "reshape": lambda w: w.reshape(6, -1),
    "reshape by tuple": lambda w: w.reshape((24,)),
    "element": lambda w: w[-1, 2, 0],
    "slices": lambda w: w[::-2, None, ..., 1:],
    "gather": lambda w: w[np.array([3, 0, 3])],
    "mask": lambda w: w[np.array([True, False, False, True])],
}


@pytest.fixture
def w():
    return fj.encode(X, fj.flyte24)


def test_attributes(w):
    assert (w.shape, w.ndim, w.size, w.nbytes, len(w)) == ((4, 3, 2), 3, 24, 72, 4)
    assert (w.dtype, w.sharding) == (np.float32, fj.decode(w).sharding)
    assert not hasattr(jax.device_get(w), "sharding")
    assert not hasattr(w, "__jax_array__")  # It would make `x @ w` bypass the kernels.


def test_a_transposition_of_the_last_two_axes_is_free_in_a_product(w):
    def product(x, w):
        return x @ w.transpose(0, -1, 1)

    x = jnp.ones((5, 2))
    by_property = jax.jit(lambda x, w: x @ w.mT).lower(x, w).as_text()
    assert jax.jit(product).lower(x, w).as_text().split("\n")[1:] == by_property.split("\n")[1:]


@pytest.mark.parametrize("format", ["flyte16", "flyte24", "flyte40", "flyte48", "flyte56"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (2, 3), (40, 6, 7)], ids=str)
def test_printing_shows_the_values_as_numpy_does(format, shape):
    values = oracle.round_to(np.random.default_rng(0).normal(size=shape), format)
    with jax.enable_x64(True):
        w = fj.encode(values, format)
    text = np.array2string(np.asarray(values, w.dtype), separator=", ")
    start = f"FlyteArray({format}, shape={shape}, values="
    assert str(w) == repr(w) == start + "\n" * ("\n" in text) + text + ")"


def test_a_flyte_without_values_prints_its_format_and_shape(w):
    printed = []
    jax.eval_shape(lambda traced: printed.extend([repr(traced), repr(w)]), w)
    assert printed.pop() == repr(w)
    deleted = jax.tree.map(jnp.copy, w)
    jax.tree.leaves(deleted)[1].delete()
    printed += map(repr, [deleted, jax.eval_shape(lambda: w), jax.tree.map(np.float32, w)])
    assert printed == ["FlyteArray(flyte24, shape=(4, 3, 2))"] * 4


def test_debug_print_shows_the_values(capsys):
    jax.jit(lambda w: jax.debug.print("{}", w))(fj.encode([1.5, -2.0], fj.flyte24))
    jax.effects_barrier()
    assert "values=[ 1.5, -2. ]" in capsys.readouterr().out


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_elements_move_as_in_numpy(w, move):
    assert_identical(fj.decode(move(w)), move(VALUES))
    assert_identical(fj.decode(jax.jit(move)(w)), move(VALUES))


@pytest.mark.parametrize("format", ["flyte16", "flyte56"])
def test_one_plane_and_three_move_alike(format, x64):
    moved = jax.jit(lambda w, i: w.T[i].reshape(-1))(fj.encode(X, format), 1)
    assert_identical(fj.decode(moved), oracle.round_to(X, format).T[1].reshape(-1))


def test_iteration_ends(w):
    assert_identical([fj.decode(row) for row in w], VALUES)


def test_vmap_and_scan(w):
    assert_identical(jax.vmap(fj.decode, in_axes=1, out_axes=1)(w), VALUES)
    _, rows = jax.lax.scan(lambda _, row: (None, row.T), None, w)
    assert_identical(fj.decode(rows), VALUES.mT)
    encoded = jax.vmap(lambda x: fj.encode(x, fj.flyte24))(VALUES.astype(np.float32))
    chex.assert_trees_all_equal(encoded, w)


@pytest.mark.optimised
def test_the_bfloat16_view_is_nearest_with_ties_away_from_zero():
    x = oracle.value_of(np.arange(0x3F0000, 0x400000), fj.flyte24)
    x = np.concatenate([x, -x])
    toward, away = (oracle.round_to(x, fj.flyte16, way) for way in ("truncate", "away"))
    w = fj.encode(x, fj.flyte24)
    assert w.astype(jnp.bfloat16) is jax.tree.leaves(w)[0]
    assert_identical(
        w.astype(jnp.bfloat16), np.where(abs(away - x) <= abs(x - toward), away, toward)
    )


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32, jnp.float64, jnp.int32])
@pytest.mark.optimised
def test_astype_converts_the_decoded_values(w, dtype, x64):
    chex.assert_trees_all_equal(np.asarray(w.astype(dtype)), VALUES.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("format", "planes"),
    [
        ("flyte16", {".hi": "bfloat16"}),
        ("flyte24", {".hi": "bfloat16", ".lo": "int8"}),
        ("flyte40", {".hi": "uint32", ".lo": "uint8"}),
        ("flyte48", {".hi": "uint32", ".lo": "uint16"}),
        ("flyte56", {".hi": "uint32", ".mid": "uint16", ".lo": "uint8"}),
    ],
)
def test_the_names_and_types_that_checkpoints_hold(format, planes, x64):
    leaves = jax.tree.leaves_with_path(fj.encode(X, format))
    assert {jax.tree_util.keystr(path): leaf.dtype.name for path, leaf in leaves} == planes
    assert {leaf.shape for _, leaf in leaves} == {X.shape}


def test_abstract_leaves(w):
    abstract = jax.eval_shape(lambda w: w.T, w)
    assert (abstract.format, abstract.shape, abstract.nbytes) == (fj.flyte24, (2, 3, 4), 72)
    assert "flyte24" in repr(jax.tree.map(lambda _: "not an array", w))


def test_nnx_does_not_take_an_abstract_flyte_for_floats(w):
    nnx = import_nnx()
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))):
        abstract = nnx.eval_shape(lambda: nnx.Param(w))
    assert abstract.get_value().format == fj.flyte24


@pytest.mark.parametrize(
    "travel",
    [jax.device_get, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))],
    ids=["host", "copy", "pickle"],
)
def test_copies_still_work(w, travel):
    assert jax.tree.structure(travel(w)) == jax.tree.structure(w)
    assert_identical(fj.decode(travel(w).T), VALUES.T)


IMPLICIT = {
    "np.asarray": np.asarray,
    "np.exp": lambda w: np.exp(w),
    "np.concatenate": lambda w: np.concatenate([w, w]),
    "jnp.asarray": jnp.asarray,
    "jnp.array": lambda w: jnp.array([w, w], jnp.float32),
    "jnp.sum": jnp.sum,
    "jnp.stack": lambda w: jnp.stack([w, w]),
    "jnp.einsum": lambda w: jnp.einsum("ijk->i", w),
    "jnp.where": lambda w: jnp.where(True, w, 0),
    "lax.add": lambda w: jax.lax.add(w, w),
    "lax.convert_element_type": lambda w: jax.lax.convert_element_type(w, jnp.float32),
    "set": lambda w: jnp.zeros(w.shape).at[:].set(w),
}


@pytest.mark.parametrize("misuse", IMPLICIT.values(), ids=IMPLICIT)
def test_no_function_decodes_implicitly(w, misuse):
    for function in misuse, jax.jit(misuse):
        with pytest.raises((TypeError, ValueError), match="FlyteArray"):
            function(w)


BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("op", [getattr(operator, name) for name in BINARY], ids=BINARY)
def test_binary_operators_decode(op):
    a, b = np.float32([[1 + 2**-15, 2, 7], [3, 2, 0.5]])
    v, w = fj.encode(a, fj.flyte24), fj.encode(b, fj.flyte16)
    pairs = [(v, w), (v, b), (a, w), (jnp.asarray(a), w), (v, 2), (2.0, w), (np.float32(2), w)]
    for left, right in pairs:
        exact = op(*(a if x is v else b if x is w else x for x in (left, right)))
        result = op(left, right)
        assert isinstance(result, jax.Array)
        np.testing.assert_allclose(result, exact, rtol=3e-7, strict=True)


@pytest.mark.parametrize("op", [operator.neg, operator.pos, abs])
def test_unary_operators_decode(w, op):
    assert_identical(op(w), op(VALUES))


def test_operators_pass_gradients(w):
    grad = jax.jit(fj.grad(lambda w: jnp.sum(jnp.ones(w.shape) * w * w - abs(w) + 3 * -w)))(w)
    np.testing.assert_allclose(grad, 2 * VALUES - np.sign(VALUES) - 3, atol=1e-6)


def test_a_leaf_wise_cast_is_caught(w):
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), w)
    with pytest.raises(TypeError, match=r"float32.*fj\.decode_tree"):
        fj.decode(cast)


@pytest.mark.parametrize("op", [operator.eq, operator.ne])
def test_comparisons_are_elementwise(op):
    a, b = np.float32([[0, -0.0, 1, np.nan, 3], [-0.0, 0, 2, np.nan, 3]])
    v, w = fj.encode(a, fj.flyte24), fj.encode(b, fj.flyte16)
    for compare in op, jax.jit(op):
        for left, right, expected in [
            (v, w, op(a, b)),
            (v, v, op(a, a)),
            (v, 0, op(a, 0)),
            (0.0, v, op(0, a)),
            (v, b, op(a, b)),
            (b, v, op(b, a)),
            (jnp.asarray(b), v, op(b, a)),
            (v[:, None], w[None], op(a[:, None], b[None])),
        ]:
            np.testing.assert_array_equal(compare(left, right), expected, strict=True)
    np.testing.assert_array_equal(jax.jit(jnp.where)(op(v, w), 1, 0), op(a, b))


@pytest.mark.parametrize("value", [0.0, -0.0, 2**-100, np.nan, [0.0], [[3.0]]], ids=str)
def test_one_element_has_the_truth_of_its_value(value):
    assert bool(fj.encode(value, fj.flyte24)) is bool(np.float32(value))


def test_many_elements_or_none_have_no_truth(w):
    for ambiguous in w, w[:0], w == w[::-1], w != 0:
        with pytest.raises(ValueError, match="ambiguous"):
            bool(ambiguous)


def test_a_comparison_is_that_of_an_array(w):
    assert isinstance(w == w, jax.Array)
    assert (w == None, w != "w") == (False, True)  # noqa: E711
    with pytest.raises(ValueError, match="ambiguous"):
        assert w in [w[::-1], w]
    with pytest.raises((TypeError, ValueError), match="broadcast"):
        assert w == w.T
    assert {w: 1, fj.encode(X, fj.flyte24): 2}[w] == 1


@pytest.mark.parametrize("equal", [np.array_equal, np.array_equiv])
def test_numpy_compares_the_values(w, equal):
    assert equal(w, w)
    assert equal(VALUES, a2=w)
    assert not equal(w, w[::-1])


def test_numpy_still_reads_attributes_and_converts_nothing(w):
    assert (np.shape(w), np.ndim(w), np.transpose(w).format) == (w.shape, w.ndim, w.format)
    with pytest.raises(TypeError, match=r"fj\.decode"):
        np.concatenate([VALUES, w])


def test_a_flyte_can_be_a_static_argument(w):
    decode = jax.jit(fj.decode, static_argnums=0)
    for flyte, values in [(w, VALUES), (w[::-1], VALUES[::-1]), (w, VALUES)]:
        assert_identical(decode(flyte), values)
    # With so many in its cache, `jit` would compare some if it went by a part of their hashes.
    length = jax.jit(len, static_argnums=0)
    assert {int(length(copy.copy(w))) for _ in range(200)} == {4}


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="NumPy asks for __numpy_dtype__ from 2.4"
)
@pytest.mark.parametrize(
    "misuse",
    [
        np.dtype,
        X.astype,
        lambda format: jnp.zeros(3, format),
        lambda format: jnp.ones(3).astype(format),
        lambda format: jnp.asarray(X, format),
        lambda format: jax.random.normal(jax.random.key(0), (3,), format),
        lambda format: jax.lax.convert_element_type(1.0, format),
    ],
)
def test_a_format_is_not_a_dtype(misuse):
    with pytest.raises(TypeError, match=r"fj\.encode\(x, fj\.flyte24\)"):
        misuse(fj.flyte24)


def test_a_format_still_gives_its_decoded_type(w):
    assert isinstance(w.format, fj.Format)
    assert w.format.dtype == fj.matmul(w, w.mT, out_dtype=w.format).dtype == jnp.float32


@pytest.mark.parametrize("format", [fj.flyte16, "flyte16", fj.flyte24, fj.flyte40], ids=repr)
@pytest.mark.optimised
def test_astype_a_format_encodes_again(w, format, x64):
    assert str(w.astype(format).format) == str(format)
    assert_identical(fj.decode(w.astype(format)), oracle.round_to(VALUES, format))


@pytest.mark.parametrize("rounding", ["nearest", "truncate", "stochastic"])
@pytest.mark.optimised
def test_a_flyte_encodes_as_its_values_do(w, rounding):
    arguments = fj.flyte16, rounding, jax.random.key(0)
    expected = fj.encode(VALUES, *arguments)
    chex.assert_trees_all_equal(fj.encode(w, *arguments), expected)
    chex.assert_trees_all_equal(fj.round_to(w, *arguments), fj.decode(expected))
    chex.assert_trees_all_equal(fj.encode(w, fj.flyte24, *arguments[1:]), w)
    grad = fj.grad(lambda w: jnp.sum(fj.encode(w, *arguments) * 3))(w)
    assert_identical(grad, np.full(X.shape, 3.0))


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8"])
def test_a_big_endian_operand_multiplies(dtype):
    x, identity = np.array([[1, -2], [3, 0.5]], dtype), fj.encode(np.eye(2), fj.flyte24)
    assert_identical(x @ identity, x.astype(np.float64))
    assert_identical(identity @ x, x.astype(np.float64))
