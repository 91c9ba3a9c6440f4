"""Weights whose rows are not a multiple of 16 bytes are read in place."""

import functools
import math
import re

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
import pytest
from jax import lax

import flyte_jax as fj
from flyte_jax._measure.cases import Case
from pallas_kernels.hardware import H100
from pallas_kernels.tiers import unaligned_block
from tests.products import (
    GPU,
    INTERPRETER,
    MMA,
    RTX_3090,
    as_if_on,
    context_of,
    cuda_text,
    error,
    implementation_of,
    posing_as,
    stored,
    tolerance,
)

RNG = np.random.default_rng
IN_PLACE, PADDED = "B is not aligned, and cp.async reads it in place", "B is padded"
HEAD = "16x768x50257:float32@flyte24"
PRODUCTS = [
    "16x100x50257:float32@flyte24",
    "16x50257x100:float32@flyte24.T",
    "3x40x1302x523:flyte24@float32.T",
    "128x1003x2050:float32@flyte24",
    "3x20x301x1207:float32@flyte16",
    "100x2056x1001:bfloat16@flyte24.T",
    "1x1001x3003:flyte24@flyte24",
]


def on_the_gpu(*cases):
    return [pytest.param("gpu", *case, marks=GPU.marks) for case in cases]


def in_the_interpreter(*cases):
    return [pytest.param("interpreter", *case, marks=INTERPRETER.marks) for case in cases]


@pytest.mark.parametrize(
    ("backend", "dtype", "residues"),
    on_the_gpu(("int8", range(16)), ("int16", range(8)), ("int32", range(4)))
    + in_the_interpreter(("int8", [13])),
    ids=str,
)
def test_a_window_holds_its_block_and_zeros_beyond_the_edges(backend, dtype, residues):
    from pallas_kernels.gpu import launch, unaligned
    from pallas_kernels.gpu.layouts import scalar_layout
    from pallas_kernels.gpu.ring import store_unoptimized

    shape = 16, 128
    stacks = [RNG(r).integers(1, 128, (2, 21, 144 + r), dtype) for r in residues]

    def program(stacks, outs, buffers):
        tile = lax.axis_index("program")
        corner = tile >> 2, (tile >> 1 & 1) * shape[0], (tile & 1) * shape[1]
        for stack, out, buffer in zip(stacks, outs, buffers, strict=True):
            window = unaligned.Window(stack, corner, shape)
            window.fetch(buffer)
            unaligned.wait(pending=0)
            view = window.view(buffer)
            values = plgpu.load(view, layout=scalar_layout(32), optimized=False)
            store_unoptimized(out.at[tile], values)

    def copy(stacks):
        blocks = [unaligned_block(shape, stack.dtype, stack.shape[-1]) for stack in stacks]
        return launch.run(
            "windows",
            program,
            inputs=stacks,
            outputs=[jax.ShapeDtypeStruct((8, *shape), dtype)] * len(stacks),
            scratch=[plgpu.SMEM(block.shape, dtype) for block in blocks],
            programs=8,
            warpgroups=1,
        )

    with context_of(backend):
        results = jax.device_get(jax.jit(copy)(stacks))
    for stack, tiles in zip(stacks, results, strict=True):
        padded = np.pad(stack, [(0, 0), (0, 32 - 21), (0, 256 - stack.shape[-1])])
        expected = padded.reshape(2, 2, 16, 2, 128).swapaxes(2, 3).reshape(tiles.shape)
        np.testing.assert_array_equal(tiles, expected)


@pytest.mark.parametrize(
    ("backend", "name"),
    on_the_gpu(*zip(PRODUCTS))
    + [pytest.param(*mma.values, name, marks=mma.marks) for mma in MMA for name in PRODUCTS]
    + in_the_interpreter(("5x67x75:float32@flyte24",), ("5x75x67:bfloat16@flyte24.T",)),
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")
def test_products_keep_the_contract_and_no_row_leaks_into_its_neighbours(backend, name):
    case = Case.parse(name)
    a, x = stored(RNG(0).standard_normal(case.shape(case.m, case.k)), case.a)
    rows = RNG(1).standard_normal(case.shape(*[case.k, case.n][:: -1 if case.transposed else 1]))
    implementation = implementation_of(backend)
    multiply = jax.jit(functools.partial(case.multiply, implementation=implementation))

    def product():
        b, y = stored(rows, case.b)
        with context_of(backend):
            return np.asarray(multiply(a, b)), x @ (y.mT if case.transposed else y)

    with as_if_on():
        assert IN_PLACE in case.explain(implementation=implementation).reason
    clean, exact = product()
    assert error(clean, exact) <= tolerance(case.a, case.b)

    # These share their chunks with the rows before and after, and with the next matrix.
    rows[..., 0, 0], rows[..., 3, 1], rows[..., 9, -1], rows[..., -1, -2] = [np.inf, np.nan] * 2
    result, exact = product()
    assert 0 < np.isfinite(exact).mean() < 1
    np.testing.assert_array_equal(result, np.where(np.isfinite(exact), clean, exact))


def copies_of_the_weight(function, case, card=H100):
    """Returns the operations, kernels aside, that make an array with as many values as B's."""
    with posing_as(card):
        text = cuda_text(function, *jax.eval_shape(case.random_operands))
    assert "flyte_gemm" in text
    assert "output_operand_alias<" not in text  # XLA would copy an operand that may be written.
    operations = re.findall(r"= \"?stablehlo\.(\w+).* tensor<((?:\d+x)+)\w+>$", text, re.MULTILINE)
    return {
        name
        for name, shape in operations
        if math.prod(map(int, shape.split("x")[:-1])) >= case.k * case.n
        and name not in ("reshape", "custom_call")
    }


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("name", "precision"),
    [(HEAD, "high"), pytest.param("4000x4097x4099", "fast", marks=pytest.mark.slow)],
)
def test_the_program_makes_no_copy_of_the_weight(name, precision):
    case = Case.parse(name)
    assert not copies_of_the_weight(case.at(precision).multiply, case)


@pytest.mark.lowering
@pytest.mark.parametrize("name", [HEAD, "128x50257x768:float32@flyte24.T"])
def test_nor_does_the_mma_kernel_on_a_card_without_tma(name):
    case = Case.parse(name)
    with posing_as(RTX_3090):
        assert case.explain().implementation == "mosaic_gpu_mma"
    assert not copies_of_the_weight(case.multiply, case, RTX_3090)


@pytest.mark.lowering
def test_nor_does_the_gradient_of_its_input():
    gradient = jax.grad(lambda x, w: (x @ w).sum())
    assert not copies_of_the_weight(gradient, Case.parse(HEAD))


@pytest.mark.lowering
def test_a_config_without_room_for_unaligned_blocks_runs_on_a_padded_copy_and_says_so():
    case, config = Case.parse(HEAD), fj.Config("kern_a_kern_b", 16, 64, 128, stages=6, swap=True)
    with as_if_on():
        assert PADDED in case.explain(config=config).reason
    assert copies_of_the_weight(functools.partial(case.multiply, config=config), case) == {"pad"}


@pytest.mark.lowering
@pytest.mark.parametrize(
    "name",
    [
        "38x505x405:float32@flyte24",
        "121x447x1159:float32@flyte16",
        "68x463x2211:bfloat16@flyte24.T",
        "128x50257x768:float32@flyte24.T",
    ],
)
def test_by_default_few_rows_read_a_weight_of_any_size_in_place(name):
    with as_if_on():
        assert IN_PLACE in Case.parse(name).explain().reason


@pytest.mark.gpu
def test_packing_pads_in_the_same_pass():
    case = Case.parse("1000x1001x1003")
    multiply = jax.jit(functools.partial(case.multiply, strategy="pack_a_pack_b"))
    text = multiply.lower(*jax.eval_shape(case.random_operands)).compile().as_text()
    made = re.findall(r"= (.*) (?:fusion|pad|copy)\(", text.partition("ENTRY")[2])
    terms = [len(re.findall(r"bf16\[", types)) for types in made if "f32[" not in types]
    assert terms in ([2, 2], [4]), made  # Each pass writes an operand's two terms, and no other.
