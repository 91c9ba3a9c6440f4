"""The GPT-2 benchmark: its model is GPT-2, each part runs, and the wide one reaches the kernels."""

import dataclasses
import json
import re
from pydoc_data import topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import flyte_jax as fj
from tests import products
from tests.benchmarks_tests.binaries import benchmark
from tests.nnx import import_nnx

import_nnx()

from benchmarks.gpt2 import contenders, inference, programs, training, weights  # noqa: E402
from benchmarks.gpt2.sizes import FULL, TOY  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.unoptimised]

WIDTH, HEADS = 16, 2
LAYERS = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}


@pytest.fixture(scope="module")
def tensors():
    shapes = {"wte.weight": (40, WIDTH), "wpe.weight": (16, WIDTH)}
    for name in "h.0.ln_1", "h.0.ln_2", "ln_f":
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    for name, (rows, columns) in LAYERS.items():
        shapes[f"h.0.{name}.weight"] = rows * WIDTH, columns * WIDTH
        shapes[f"h.0.{name}.bias"] = (columns * WIDTH,)
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def folder(tensors, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = {"n_embd": WIDTH, "n_layer": 1, "n_head": HEADS, "vocab_size": 40, "n_positions": 16}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 1e-5}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def exact_logits(tensors, tokens):
    """GPT-2 of one layer in NumPy float64, on the checkpoint's own names and layout."""

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def linear(name, x):
        return x @ tensors[f"h.0.{name}.weight"] + tensors[f"h.0.{name}.bias"]

    length = len(tokens)
    x = tensors["wte.weight"][tokens].astype(np.float64) + tensors["wpe.weight"][:length]
    q, k, v = (
        linear("attn.c_attn", norm("h.0.ln_1", x)).reshape(length, 3, HEADS, -1).swapaxes(0, 1)
    )
    scores = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(WIDTH / HEADS)))
    mixed = np.einsum("hij,jhd->ihd", scores / scores.sum(-1, keepdims=True), v)
    x += linear("attn.c_proj", mixed.reshape(length, WIDTH))
    y = linear("mlp.c_fc", norm("h.0.ln_2", x))
    x += linear("mlp.c_proj", y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))))
    return norm("ln_f", x) @ tensors["wte.weight"].T


def test_the_model_is_gpt2(tensors, folder):
    config, tokens = weights.read_config(folder), np.int32([3, 39, 0, 7, 3])
    loaded = weights.from_hugging_face(config, weights.read_tensors(folder))
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        logits = jax.jit(programs.forward(config, 1, 5).function)(loaded, tokens[None])
    assert products.error(logits[0], exact_logits(tensors, tokens)) < 1e-5
    with pytest.raises(ValueError, match=r"no tensor 'h\.1\."):
        weights.from_hugging_face(dataclasses.replace(config, layers=2), tensors)


def test_every_part_runs_at_toy_size(folder, tmp_path):
    out, parts = tmp_path / "gpt2.json", "--parts=compile,accuracy,token,step,run"
    files = f"--weights={folder}", f"--text={topics.__file__}", f"--out={out}"
    run = benchmark("gpt2", "--toy", parts, *files, JAX_PLATFORMS="cpu")
    assert run.returncode == 0, run.stderr
    stored = json.loads(out.read_text())["rows"]
    assert len(run.stdout.splitlines()) == 1 + len(stored)
    rows = {(row["work"], row["contender"]): row for row in stored if "kernel" not in row}
    greedy = rows["4 greedy tokens", contenders.FLYTE]
    assert greedy["same_tokens"] == 4
    assert 0 < greedy["error"] < 1e-4
    assert rows["compile one token", contenders.FLYTE]["ratio"] > 0
    flyte, plain = (rows["one token for 2", x] for x in (contenders.FLYTE, contenders.HIGHEST))
    assert flyte["weight_bytes"] == 0.75 * plain["weight_bytes"]
    assert rows["a step on 16 tokens", training.LIFTED]["gradient_error"] < 1e-4
    compressed = rows["20 AdamW steps", training.COMPRESSED]
    assert round(compressed["bytes_per_parameter"], 2) == 7
    assert abs(compressed["difference"]) < 0.01 < compressed["fall"]


def test_a_wrong_result_is_not_timed():
    for wrong in 1.1, np.nan:
        with pytest.raises(ArithmeticError, match="ours is off by"):
            contenders.checked_error([1.0, wrong], [1.0, 1.0], 1e-2, "ours")


def test_the_sizes_are_those_of_the_targets():
    assert contenders.count(programs.weight_shapes(FULL.public)) == 124_439_808
    assert contenders.count(programs.weight_shapes(FULL.wide)) > 1e9
    assert contenders.count(programs.weight_shapes(FULL.bytewise)) > 1e7


@pytest.mark.lowering
@pytest.mark.parametrize(("sequences", "head"), [(1, "xla"), (16, "mosaic_gpu")])
def test_on_an_h100_a_token_reads_every_matrix_in_place(sequences, head):
    config = dataclasses.replace(FULL.wide, layers=1)
    plain = programs.one_token(config, sequences, FULL.cached_tokens + 1)
    ours = inference.token_contenders(config, sequences, FULL.cached_tokens)[contenders.FLYTE]
    with jax.numpy_dtype_promotion("standard"), products.as_if_on():
        report = fj.explain_lift(plain.function, *ours.shapes)
        assert products.kernels(ours.function, *ours.shapes)
    matrices = [w for w in report.weights if "kernel" in w.name or "embedding" in w.name]
    assert [(w.decoded, w.copied) for w in matrices] == [((), ())] * 8
    assert [p.implementation for p in report.products if p.weights] == ["mosaic_gpu"] * 6 + [head]


def test_the_exact_gradient_has_no_float32_product(x64):
    config = dataclasses.replace(TOY.wide, embedding_dtype="float64")
    shapes = programs.weight_shapes(config)
    wide = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float64), shapes)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        lowered = jax.jit(jax.grad(programs.loss(config))).lower(wide, jnp.zeros((1, 9), int))
    dots = re.findall(r"stablehlo\.dot_general.*", lowered.as_text())
    assert dots
    assert not any("f32" in dot for dot in dots)
