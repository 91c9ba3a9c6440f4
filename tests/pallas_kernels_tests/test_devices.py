"""Row operations, probes and a layer are chosen for the device on which they will run."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import pallas_kernels as pk
from pallas_kernels import Tier, dispatch, hardware, transformer
from pallas_kernels.transformer import Fusion, LayerPlan, Tiling
from pallas_kernels.transformer.linear import epilogues
from pallas_kernels.transformer.linear.launch import configs
from tests.pallas_kernels_tests.test_block import Dense
from tests.products import as_if_on

H100, A100, T4 = hardware.H100.name, "NVIDIA A100-SXM4-80GB", "Tesla T4"
UNFUSED = LayerPlan(Tiling(Tier.H), Tiling(Tier.H), None)
FUSED = dataclasses.replace(UNFUSED, fusion=Fusion(attention=2))
QKV = np.ones((1, 16, 192), jnp.bfloat16)


def attend(plan, qkv, allow_cudnn=True):
    return plan.run(lambda kernels, x: transformer.attend(kernels, x, 1, None, allow_cudnn), qkv)


def with_cudnn():
    return mock.patch.object(cudnn, "check_cudnn_version", return_value=91200)


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def gpu(name, capability, cores):
    return SimpleNamespace(
        platform="gpu", device_kind=name, compute_capability=capability, core_count=cores
    )


@contextlib.contextmanager
def machine(*gpus):
    """Makes the first CPU devices look like `gpus`, and yields them."""
    present = hardware._present
    with mock.patch.object(hardware, "_present", lambda device: present(gpus[device.id])):
        yield jax.devices("cpu")[: len(gpus)]


def first_choice(function, *args):
    """Returns what the dispatcher first chooses in `function`, which stops there."""
    choose = dispatch.choose

    def stop(*arguments):
        raise StopIteration(choose(*arguments))

    with mock.patch.object(dispatch, "choose", stop), pytest.raises(StopIteration) as stopped:
        function(*args)
    return stopped.value.value


X, TABLE = np.ones((3, 136), np.float32), np.zeros(256, np.int32)
OPERATIONS = {  # Each with its operand, and its back end on an H100.
    "softmax": (pk.softmax, X, "mosaic_gpu"),
    "swiglu": (pk.swiglu, X, "mosaic_gpu"),
    "transfer": (pk.transfer, X, "mosaic_gpu"),
    "norm": (lambda residual: pk.residual_rms_norm(X, residual), X, "mosaic_gpu"),
    "probe": (lambda table: pk.latency_probe(table, 1, tier=Tier.L), TABLE, "mosaic_gpu"),
    "layer": (lambda qkv: attend(FUSED, qkv), QKV, "mosaic_gpu"),
    "cudnn": (lambda qkv: attend(UNFUSED, qkv), QKV, "cudnn"),
}


@pytest.mark.lowering
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("order", [1, -1], ids=["T4 first", "H100 first"])
def test_of_two_unlike_gpus_the_one_that_computes_decides(name, order):
    function, operand, on_h100 = OPERATIONS[name]
    gpus = [gpu(T4, "7.5", 40), gpu(H100, "9.0", 114)][::order]
    expected = [(T4, "xla"), (H100, on_h100)][::order]
    with machine(*gpus) as devices, with_cudnn():
        for device, wanted in zip(devices, expected, strict=True):
            committed = first_choice(function, jax.device_put(operand, device))
            with jax.default_device(device):
                by_default = first_choice(function, operand)
            assert (by_default.device.name, by_default.backend.name) == wanted
            # Mosaic would compile for the first GPU.
            is_foreign = device != devices[0] and wanted[1] == "mosaic_gpu"
            assert committed.device.name == wanted[0]
            assert committed.backend.name == ("xla" if is_foreign else wanted[1])


@pytest.mark.lowering
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_described_t4_gets_xla_on_a_machine_with_an_h100(name):
    function, operand, _ = OPERATIONS[name]
    with machine(gpu(H100, "9.0", 132)), with_cudnn(), as_if_on(T4):
        choice = first_choice(function, operand)
    assert choice.backend.name == "xla"
    assert T4 in choice.reason


@pytest.mark.parametrize(
    ("device", "dtype", "allow_cudnn", "expected"),
    [
        (A100, jnp.bfloat16, True, True),
        (T4, jnp.bfloat16, True, False),
        ("An unknown GPU", jnp.bfloat16, True, False),
        (A100, jnp.float32, True, False),
        (A100, jnp.bfloat16, False, False),
    ],
)
def test_where_attention_lowers_to_cudnn(device, dtype, allow_cudnn, expected):
    with as_if_on(device), with_cudnn():
        text = lowered(lambda qkv: attend(FUSED, qkv, allow_cudnn), QKV.astype(dtype))
    assert ("__cudnn" in text) == expected
    assert "mosaic_gpu" not in text


def test_without_the_library_attention_runs_in_xla_and_says_why():
    with as_if_on(A100), mock.patch.object(cudnn, "cuda_versions", None):
        assert "cuDNN is not detected" in first_choice(attend, UNFUSED, QKV).reason
        assert "__cudnn" not in lowered(lambda qkv: attend(UNFUSED, qkv), QKV)


@pytest.mark.lowering
def test_the_branch_for_other_platforms_does_not_trace_cudnn():
    with as_if_on(), with_cudnn() as asked:
        assert "custom_call" not in lowered(lambda qkv: attend(FUSED, qkv), QKV, platform="cpu")
    asked.assert_not_called()


@pytest.mark.lowering
@pytest.mark.parametrize(("index", "attention", "product"), [(0, 132, 66), (1, 88, 53)])
def test_the_grid_follows_the_cores_of_the_chosen_gpu(index, attention, product):
    """264 work items take two waves of 132 cores, or three of 114. A product runs on pairs."""
    from pallas_kernels.gpu import launch

    config = next(configs(epilogues.PLAIN, 192))
    plan = dataclasses.replace(UNFUSED, fusion=Fusion(attention=2, qkv=config))

    def layer(kernels, x):
        qkv = transformer.project(kernels, x, Dense(jnp.ones((192, 64), x.dtype)))
        return transformer.attend(kernels, qkv, 1, None)

    def no_kernel(*_, outputs, **__):
        return [jnp.zeros(out.shape, out.dtype) for out in outputs]

    with (
        machine(gpu(H100, "9.0", 132), gpu("NVIDIA H100 PCIe", "9.0", 114)) as devices,
        jax.default_device(devices[index]),
        mock.patch.object(launch, "run", side_effect=no_kernel) as run,
    ):
        jax.eval_shape(lambda: plan.run(layer, jnp.ones((264, 85, 64), jnp.bfloat16)))
    assert [call.kwargs["programs"] for call in run.call_args_list] == [product, attention]
