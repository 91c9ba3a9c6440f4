"""What `matmul` chooses, what `explain` says of it, and what both refuse."""

import dataclasses
import functools
import json
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from pallas_kernels import hardware
from pallas_kernels.gemm.config import STRATEGIES
from pallas_kernels.gemm.hopper import tuning
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32, MatrixType, Problem
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from tests.pallas_kernels_tests.test_devices import first_choice, gpu, machine
from tests.products import as_if_on, kernels

CONFIG = fj.Config("kern_a_pack_b", 128, 128, 64, stages=3)


def typed(*shape, kind="flyte24"):
    if kind.startswith("flyte"):
        return jax.eval_shape(lambda: fj.encode(jnp.ones(shape), kind))
    return jax.ShapeDtypeStruct(shape, kind)


@pytest.mark.lowering
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_is_its_own_program(strategy):
    a = typed(512, 512)
    with as_if_on():
        explanation = fj.explain(a, a, strategy=strategy)
        names = kernels(functools.partial(fj.matmul, strategy=strategy), a, typed(512, 256))
    assert (explanation.implementation, explanation.strategy) == ("mosaic_gpu", strategy)
    assert names == ["flyte_pack"] * strategy.count("pack") + [f"flyte_gemm_{strategy}"]


@pytest.mark.lowering
def test_the_order_is_config_then_table_then_heuristic():
    listed, other = typed(1024, 1024), typed(1040, 1040)
    with as_if_on():
        assert fj.explain(listed, listed, config=CONFIG).config == CONFIG
        assert "table for NVIDIA H100" in fj.explain(listed, listed).reason
        assert "heuristic" in fj.explain(other, other).reason
    with as_if_on("NVIDIA H200"):
        assert "heuristic" in fj.explain(listed, listed).reason


@pytest.mark.lowering
@pytest.mark.parametrize("size", [1000, 4097])
def test_unaligned_cubes_run_on_the_kernels(size):
    a = typed(size, size)
    with as_if_on():
        assert kernels(fj.matmul, a, a)[-1] == f"flyte_gemm_{fj.explain(a, a).strategy}"


@pytest.mark.lowering
@pytest.mark.parametrize("strategy", [STRATEGIES[0], STRATEGIES[-1]])
def test_the_kernels_lower_in_64_bit_mode(x64, strategy):
    a = typed(3, 200, 2000)
    assert kernels(lambda a: fj.matmul(a, a.mT, strategy=strategy), a)[-1].endswith(strategy)


@pytest.mark.lowering
def test_a_bfloat16_gradient_lowers_with_its_sums_split():
    x, w = typed(256, 1024, kind="bfloat16"), typed(1024, 4096)
    with as_if_on():
        backward = typed(256, 4096, kind="float32"), typed(4096, 1024)
        assert fj.explain(*backward, out_dtype=x.dtype).config.split_k > 1
        assert "flyte_gemm" in kernels(jax.grad(lambda x, w: (x @ w).sum()), x, w)[-1]


@pytest.mark.parametrize("seed", range(24))
def test_every_candidate_can_run(seed):
    rng = random.Random(seed)
    m, n = rng.choices([3, 8, 57, 64, 128, 256, 1000], k=2)
    planes = [(BFLOAT16,), (FLOAT32,), (BFLOAT16, np.dtype("int8"))]
    a, b = (MatrixType(rng.choice(planes), k_major=rng.random() < 0.5) for _ in "ab")
    k, out_dtype = rng.choice([100, 4096, 70_000]), (BFLOAT16, FLOAT32)[seed % 2]
    problem = Problem(rng.choice([1, 3]), m, k, n, a, b, out_dtype)
    scheme = Bfloat16Passes.of(problem, "high")
    schedules = tuning.candidates(problem, scheme, hardware.H100, every_depth=seed < 4)
    assert {schedule.obstacle for schedule in schedules} == {None}


@pytest.mark.lowering
def test_small_m_streams_the_weight_through_registers():
    with as_if_on():
        config = fj.explain(typed(4, 4096, kind="float32"), typed(4096, 8192)).config
    assert config.swap
    assert config.strategy.endswith("kern_b")


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("name", "kind", "options", "reason"),
    [
        ("NVIDIA A100-SXM4-80GB", "flyte24", {}, "this is NVIDIA A100"),
        ("NVIDIA B200", "flyte24", {}, "compute capability 9.0"),
        ("NVIDIA H200", "flyte16", {}, "bfloat16"),
        ("NVIDIA H200", "flyte40", {}, "float64"),
        ("NVIDIA H200", "float32", {"precision": "highest"}, "no faster than float32 arithmetic"),
        ("NVIDIA H200", "flyte24", {"implementation": "xla"}, "named"),
    ],
)
def test_xla_runs_for_a_stated_reason(x64, name, kind, options, reason):
    a = typed(256, 256, kind=kind)
    with as_if_on(name):
        explanation = fj.explain(a, a, **options)
        assert not kernels(functools.partial(fj.matmul, **options), a, a)
    assert (explanation.implementation, explanation.config) == ("xla", None)
    assert reason in explanation.reason


@pytest.mark.lowering
def test_the_choice_is_for_the_device_of_the_operands():
    with machine(gpu("Tesla T4", "7.5", 40), gpu(hardware.H100.name, "9.0", 132)) as devices:
        w = fj.encode(np.ones((64, 64)), "flyte24")
        old, new = (jax.device_put(w, device) for device in devices)
        assert "this is Tesla T4" in fj.explain(old, old).reason
        assert "is unlike it" in fj.explain(new, new).reason
        assert first_choice(fj.matmul, new, new).backend.name == "xla"
        with jax.default_device(devices[1]):
            assert first_choice(fj.matmul, new, new).backend.name == "mosaic_gpu"


@pytest.mark.skipif(jax.__version_info__ >= (0, 11, 2), reason="This JAX has the kernels.")
def test_old_jax_is_named_as_the_reason():
    a = typed(256, 256)
    with as_if_on():
        assert jax.__version__ in fj.explain(a, a).reason


@pytest.mark.parametrize("function", [fj.matmul, fj.explain])
@pytest.mark.parametrize(
    "options", [{"implementation": "mosaic_gpu"}, {"strategy": STRATEGIES[0]}, {"config": CONFIG}]
)
def test_a_named_kernel_does_not_fall_back_on_a_cpu(function, options):
    a = jax.device_put(fj.encode(np.ones((64, 64)), "flyte24"), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=r"'mosaic_gpu' cannot run here.*Leave out"):
        function(a, a, **options)


@pytest.mark.parametrize("function", [fj.matmul, fj.explain])
@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (np.ones((4, 5)), {}, r"\(4, 5\) and \(2, 8, 3\).*w\.T"),
        (np.ones((3, 4, 8)), {}, r"\(3, 4, 8\) and \(2, 8, 3\).*batch axes"),
        (np.ones(()), {}, "no scalars"),
        (np.ones((4, 8), np.int32), {}, "a has type int32.*astype"),
        ("text", {}, "a has type <U4"),
        (np.ones(8), {"strategy": "pack"}, "strategy='pack'.*kern_a_kern_b"),
        (np.ones(8), {"precision": "low"}, "precision='low'.*'highest'"),
        (np.ones(8), {"implementation": "triton"}, "'triton'.*mosaic_gpu"),
        (np.ones(8), {"out_dtype": jnp.int8}, "out_dtype=int8"),
        (np.ones(8), {"out_dtype": jnp.float64}, "jax_enable_x64"),
        (np.ones(8), {"config": {"stages": 2}}, "stages.*from_json"),
        (np.ones(8), {"config": CONFIG, "strategy": STRATEGIES[0]}, "config is for kern_a_pack_b"),
        (np.ones(8), {"config": CONFIG, "implementation": "xla"}, "XLA has no strategy"),
    ],
)
def test_bad_input(function, a, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(a, fj.encode(np.ones((2, 8, 3)), "flyte24"), **options)


def test_symbolic_shapes_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)
    with pytest.raises(ValueError, match="fixed shapes"):
        jax.eval_shape(fj.matmul, x, typed(8, 8))


@pytest.mark.lowering
def test_a_thin_product_is_not_padded_to_a_tile():
    with as_if_on():
        assert not kernels(fj.matmul, typed(2, 100_000), typed(100_000, 2))


@pytest.mark.lowering
def test_a_vector_needs_no_kernel_for_a_small_flyte():
    with as_if_on():
        assert not kernels(fj.matmul, typed(768, kind="float32"), typed(768, 3072))
        assert kernels(fj.matmul, typed(2048, kind="float32"), typed(2048, 2048))


@pytest.mark.gpu
def test_xla_stores_neither_a_small_flytes_values_nor_its_terms():
    x, w = typed(768, kind="float32"), typed(768, 3072)
    plan = jax.jit(fj.matmul).lower(x, w).compile().memory_analysis()
    assert plan.temp_size_in_bytes < w.size / 2


def test_a_wide_flyte_needs_x64():
    with jax.enable_x64(True):
        w = fj.encode(np.ones((2, 2)), "flyte40")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fj.matmul(w, w)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages": 9}, r"549,\d+ bytes of SMEM.*232,448.*fewer"),
        ({"block_n": 256, "block_k": 32}, "384 registers"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, message):
    a, config = typed(512, 512), dataclasses.replace(CONFIG, **changes)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(fj.matmul, config=config), a, a)


def test_a_stored_config_of_version_1_opens():
    text = (Path(__file__).parent / "data" / "config_v1.json").read_text()
    config = fj.Config("pack_a_kern_b", 16, 128, 64, 4, split_k=2, swap=True, persistent=False)
    for saved in text, text.encode("utf-16"), "\ufeff" + text, config.to_json():
        assert {fj.Config.from_json(saved)} == {config}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"block_m": 100}, r"block_m=100.*\(64, 128, 256\)"),
        ({"stages": 3.0}, "stages=3.0"),
        ({"swap": "no"}, "swap='no'"),
        ({"colour": 1}, "not a config.*colour"),
    ],
)
def test_a_bad_config_names_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        fj.Config.from_json(json.dumps(json.loads(CONFIG.to_json()) | changes))


@pytest.mark.parametrize("text", ["", "[]", "{}", "3", b"\xff\x00\x01"])
def test_other_text_is_not_a_config(text):
    with pytest.raises(ValueError, match="not a config"):
        fj.Config.from_json(text)


@pytest.mark.lowering
def test_repeated_products_are_lowered_once():
    def layers(x, weights):
        return functools.reduce(fj.matmul, weights, x)

    with as_if_on():
        one, six = (
            kernels(layers, typed(64, 256, kind="float32"), [typed(256, 256)] * n) for n in (1, 6)
        )
    assert one
    assert six == one


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4096, 4099])
def test_a_converted_and_transposed_weight_is_not_copied(rows):
    x, w = typed(16, 4096, kind="float32"), typed(rows, 4096)
    for product in (lambda x, w: x @ w.T), (lambda x, w: x @ w) if rows == 4096 else None:
        if product:
            compiled = jax.jit(product).lower(x, w).compile()
            assert "mosaic_gpu" in compiled.as_text()
            assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 10


@pytest.mark.gpu
def test_a_wide_matrix_vector_product_makes_no_copy(x64):
    w, v = typed(4096, 4096, kind="flyte40"), typed(4096, kind="float64")
    compiled = jax.jit(fj.matmul).lower(w, v).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 10


@pytest.mark.gpu
def test_the_gpu_is_found():
    assert hardware.target().cores > 100
    assert fj.explain(typed(512, 512), typed(512, 512)).implementation == "mosaic_gpu"
