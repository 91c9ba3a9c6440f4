"""`dot_general` and `einsum`: any contraction, with the weight read as it is stored."""

import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import flyte_jax as fj
from pallas_kernels.gemm.problem import Precision
from tests.flyte_jax_tests.lifting import assert_close, copies, equations, floats, weight
from tests.products import error, operand

pytestmark = pytest.mark.unoptimised

MATRICES = ((1,), (0,)), ((), ())


def random_contraction(rng):
    """Returns subscripts in `dot_general`'s order, the shapes and the dimension numbers."""
    groups = "ab", "cd", "ef", "gh"
    batch, inner, rows, columns = (letters[: rng.integers(3)] for letters in groups)
    size = {letter: int(rng.choice([1, 2, 3, 4])) for letter in "abcdefgh"}
    a, b = ("".join(rng.permutation(list(batch + inner + free))) for free in (rows, columns))
    out = batch + "".join(x for x in a + b if x in rows + columns)
    numbers = [[tuple(map(x.index, shared)) for x in (a, b)] for shared in (inner, batch)]
    return f"{a},{b}->{out}", [tuple(size[x] for x in own) for own in (a, b)], numbers


def precisions(function, *args):
    found = (x.params.get("request") for x in equations(function, *args))
    return [request.precision for request in found if request]


@pytest.mark.parametrize("seed", range(16))
def test_random_contractions_match_numpy(seed):
    rng = np.random.default_rng(seed)
    subscripts, shapes, numbers = random_contraction(rng)
    kinds = rng.choice(["flyte24", "flyte16", "float32"], 2)
    (a, exact_a), (b, exact_b) = map(operand, shapes, kinds, (0, 1))
    result = jax.jit(lambda a, b: fj.dot_general(a, b, numbers))(a, b)
    assert error(result, np.einsum(subscripts, exact_a, exact_b)) < 1e-5


@pytest.mark.parametrize(
    ("subscripts", "x_shape", "w_shape"),
    [
        ("btd,dhk->bthk", (2, 3, 8), (8, 5, 7)),
        ("bthk,hkd->btd", (2, 3, 5, 7), (5, 7, 8)),
        ("btkh,hkd->btd", (2, 3, 7, 5), (5, 7, 8)),
        ("btd,vd->btv", (2, 3, 8), (35, 8)),
        ("btd,hdk->bthk", (2, 3, 8), (5, 8, 7)),
        ("bthk,hdk->btd", (2, 3, 5, 7), (5, 8, 7)),
        ("etd,edf->etf", (5, 3, 8), (5, 8, 7)),
        ("ted,efd->tef", (3, 5, 8), (5, 7, 8)),
    ],
)
def test_the_usual_weights_are_read_in_place(subscripts, x_shape, w_shape):
    (x, exact_x), (w, exact_w) = operand(x_shape, "float32"), operand(w_shape)
    product = functools.partial(fj.einsum, subscripts)
    assert error(jax.jit(product)(x, w), np.einsum(subscripts, exact_x, exact_w)) < 1e-5
    assert w.size not in copies(product, x, w)


def test_a_weight_in_no_usable_order_is_copied():
    x, w = floats(3, 5, 8), weight(8, 5, 7)
    assert w.size in copies(functools.partial(fj.einsum, "ted,def->tef"), x, w)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("...j,jk", [(2, 3, 4), (4, 5)]),
        ("ii,ij->j", [(4, 4), (4, 5)]),
        ("ij,jk->i", [(3, 4), (4, 5)]),
        ("bij,bjk->bik", [(1, 3, 4), (2, 4, 5)]),
        ("ij,jk->ki", [(3, 0), (0, 5)]),
        (",i->i", [(), (4,)]),
    ],
)
def test_einsum_takes_numpys_notation(subscripts, shapes):
    (a, exact_a), (b, exact_b) = map(operand, shapes)
    result = jax.jit(functools.partial(fj.einsum, subscripts))(a, b)
    assert error(result, np.einsum(subscripts, exact_a, exact_b)) < 5e-6


def test_gradients_and_vmap():
    def loss(product, w, x):
        return jnp.sum(jax.vmap(lambda x: product(x, w, (((0,), (1,)), ((), ()))))(x) ** 2)

    w, x = weight(3, 8, 5), floats(2, 8, 4)
    exact = functools.partial(lax.dot_general, precision="highest")
    expected = jax.jit(jax.grad(functools.partial(loss, exact), (0, 1)))(fj.decode(w), x)
    assert_close(jax.jit(fj.grad(functools.partial(loss, fj.dot_general), (0, 1)))(w, x), expected)


@pytest.mark.parametrize(
    ("a", "b", "preferred", "expected"),
    [
        ("bfloat16", "bfloat16", None, "bfloat16"),
        ("bfloat16", "flyte16", None, "float32"),
        ("float32", "flyte24", "bfloat16", "bfloat16"),
        ("float32", "flyte40", None, "float64"),
    ],
)
def test_result_types_are_those_of_lax(a, b, preferred, expected, x64):
    product = functools.partial(
        fj.dot_general, dimension_numbers=MATRICES, preferred_element_type=preferred
    )
    assert jax.eval_shape(product, weight(2, 3, kind=a), weight(3, 4, kind=b)).dtype == expected


def test_a_float64_result_has_float64_sums(x64):
    (a, exact_a), (b, exact_b) = operand((4, 64), "float32"), operand((64, 4))
    assert error(fj.dot_general(a, b, MATRICES, None, jnp.float64), exact_a @ exact_b) < 1e-14


@pytest.mark.parametrize(
    ("given", "default", "used"),
    [
        (None, None, "high"),
        (None, "float32", "highest"),
        ("high", "highest", "high"),
        ("highest", None, "highest"),
        (lax.Precision.DEFAULT, None, "high"),
        ((lax.Precision.HIGH, lax.Precision.HIGHEST), None, "highest"),
    ],
)
def test_jaxs_precisions_are_understood(given, default, used):
    with jax.default_matmul_precision(default):
        product = functools.partial(fj.dot_general, dimension_numbers=MATRICES, precision=given)
        assert precisions(product, floats(2, 3), weight(3, 4)) == [used]


@pytest.mark.parametrize("precision", get_args(Precision))
def test_every_precision_reaches_matmul(precision):
    functions = [
        functools.partial(fj.dot_general, dimension_numbers=MATRICES, precision=precision),
        functools.partial(fj.einsum, "ij,jk", precision=precision),
        fj.lift(jnp.matmul, precision),
    ]
    general = "high" if precision == "tensorfloat32" else precision  # It takes JAX's names.
    assert [precisions(f, floats(2, 3), floats(3, 4)) for f in functions] == [
        [general],
        [precision],
        [precision],
    ]


def test_einsum_keeps_its_precision_under_another_default():
    with jax.default_matmul_precision("BF16_BF16_F32"):
        product = functools.partial(fj.einsum, "ij,jk", precision="highest")
        assert precisions(product, floats(2, 3), weight(3, 4)) == ["highest"]


def test_bad_arguments_are_refused():
    x, w = floats(2, 3), weight(3, 4)
    with pytest.raises(TypeError, match="contracting dimensions"):
        fj.dot_general(x, w.T, MATRICES)
    with pytest.raises(ValueError, match=r"BF16_BF16_F32.*decoded values"):
        fj.dot_general(x, w, MATRICES, lax.DotAlgorithmPreset.BF16_BF16_F32)
    with pytest.raises(ValueError, match="Unknown precision='best'"):
        fj.einsum("ij,jk", x, w, "best")
    with pytest.raises(TypeError, match="a has type int32"):
        fj.dot_general(x.astype(jnp.int32), w, MATRICES)
    with pytest.raises(TypeError, match="b has type int32"):
        fj.einsum("ij,jk", x, jnp.ones((3, 4), jnp.int32))


def test_it_fits_flax_for_plain_weights_and_lifted_for_flytes():
    layer, x = linen.DenseGeneral((2, 4), use_bias=False, dot_general=fj.dot_general), floats(3, 8)
    flytes = {"params": {"kernel": weight(8, 2, 4)}}
    plain = fj.decode_tree(flytes)
    expected = jnp.einsum("td,dhk", x, plain["params"]["kernel"], precision="highest")
    assert_close(layer.apply(plain, x), expected.transpose(2, 0, 1))
    assert_close(fj.lift(layer.apply)(flytes, x), expected.transpose(2, 0, 1))
    assert not copies(fj.lift(layer.apply), flytes, x)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_spec"),
    [
        (("data", None, None), (None, "model", None), None),
        ((None, "data", None), (None, None, "model"), None),
        (("data", None, "model"), ("model", None, None), jax.P("data", None, "model", None)),
    ],
)
def test_explicit_shardings_are_those_of_lax(x_spec, w_spec, out_spec):
    (x, exact_x), (w, exact_w) = operand((2, 4, 8), "float32"), operand((8, 2, 6))
    numbers = ((2,), (0,)), ((), ())
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        x, w = jax.device_put((x, w), (jax.P(*x_spec), jax.P(*w_spec)))
        result = fj.dot_general(x, w, numbers, out_sharding=out_spec)
        expected = lax.dot_general(x, fj.decode(w), numbers, out_sharding=out_spec)
    assert jax.typeof(result) == jax.typeof(expected)
    assert error(result, np.tensordot(exact_x, exact_w, 1)) < 1e-5
