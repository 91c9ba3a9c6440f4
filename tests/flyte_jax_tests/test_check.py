"""`flyte-jax check` covers every back end, catches a wrong one, and names nobody."""

import platform
import re
from pathlib import Path
from typing import get_args
from unittest import mock

import jax
import pytest

import flyte_jax as fj
from flyte_jax.__main__ import main
from flyte_jax._cli import check
from flyte_jax._measure.cases import Case
from pallas_kernels import hardware
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gemm import cpu
from tests.products import as_if_on

pytestmark = pytest.mark.unoptimised

on_cpu = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="It spoils the CPU's kernel.")


@pytest.mark.slow
def test_every_product_passes_and_is_timed(capsys):
    main(["check"])
    report = capsys.readouterr().out
    assert report.startswith(f"flyte-jax {fj.__version__}, jax {jax.__version__}")
    assert ("the sizes are small" in report) == (jax.default_backend() == "cpu")
    assert len(re.findall(r"^\d+x\d+x\d+:", report, re.MULTILINE)) == 13
    defaults = re.findall(r"\(default\) +(\S+) +(\S+) +[\d,.]+ +[\d.]+  ok", report)
    assert len(defaults) == 16
    assert all(0 < float(error) <= float(limit) <= 2e-3 for error, limit in defaults)
    assert re.search(r"\n(\d+) of \1 checks passed\.\n$", report)
    assert "mosaic_tpu was left out where it does not apply: the kernels need a TPU" in report


def one_wrong_output(result):
    return result.at[0, 700].multiply(1.01)


def one_nan(result):
    return result.at[0, 700].set(float("nan"))


def crash(result):
    raise RuntimeError(f"No\n{Path.home()}/ptxas for {Path.home().name} on {platform.node()}.")


@on_cpu
@pytest.mark.parametrize(
    ("spoil", "k", "message"),
    [
        (one_wrong_output, 5, r"The result has an error of \d.\de-0\d, above 1e-05"),
        (one_nan, 6, "The result has an error of nan"),
        (crash, 7, r"RuntimeError: No <path> for <name> on <name>\.$"),
    ],
)
def test_a_wrong_kernel_fails_its_row_alone(spoil, k, message, monkeypatch, capsys):
    """Each case has its own shape, because `jit` keeps what it has traced."""

    def kernel(a, b, gemm=cpu.gemm):
        return spoil(gemm(a, b)) if a.shape[0] == 2 else gemm(a, b)

    two = [check.Product(Case(m, k, 1024, "float32")) for m in (2, 3)]
    monkeypatch.setattr(check, "products", lambda small: two)
    monkeypatch.setattr(cpu, "gemm", kernel)
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["check"])
    lines = capsys.readouterr().out.splitlines()
    wrong, right = (line for line in lines if "(default)" in line)
    assert re.search(f" - +-  FAILED: .*{message}", wrong)  # It has no time.
    assert "  ok: xla" in right
    assert lines[-1] == "1 of 2 checks passed."


@pytest.mark.lowering
def test_each_back_end_that_applies_has_a_row():
    with as_if_on():
        rows = list(check._back_ends(Case(16, 8192, 8192, "float32"), refusals := {}))
    assert rows[0].name == "mosaic_gpu (default)"
    ran = [re.match(r"\w+", row.contender.implementation)[0] for row in rows]
    assert sorted(ran) == sorted(set(get_args(Implementation)) - {"mosaic_tpu"})
    assert list(refusals) == ["mosaic_tpu"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [(RuntimeError("No\ndriver"), "No driver$"), (AssertionError(), "JAX finds no device")],
)
def test_a_platform_that_does_not_start_is_refused_in_one_line(error, reason, monkeypatch):
    monkeypatch.setattr(hardware, "target", mock.Mock(side_effect=error))
    with pytest.raises(SystemExit, match=f"^error: There is nothing to time here: {reason}"):
        main(["check"])


def test_the_header_has_the_cards_record():
    line = "NVIDIA H100 80GB HBM3: compute capability 9.0, 132 cores, 227 KiB of SMEM"
    assert line in check._header(hardware.H100)
