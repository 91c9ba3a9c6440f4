"""Settings for the whole suite: several devices, no implicit promotion, and quick compiling."""

import gc

import jax
import pytest

from pallas_kernels import dispatch, hardware
from tests import compiling

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # Source lines slow down lowering.

# Tracing makes many objects that live long, and collecting at the usual rate costs a tenth more.
gc.set_threshold(100_000, 50, 100)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--first-cases",
        action="store_true",
        help="Of a parametrised test's cases with the same marks, run only the first.",
    )


def pytest_configure(config):
    compiling.share_compiled_programs(config.rootpath / ".pytest_cache" / "jax")
    compiling.allow_unoptimised()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--first-cases"):
        firsts = {}
        for item in items:
            marks = frozenset(mark.name for mark in item.iter_markers())
            firsts.setdefault((item.path, item.originalname, marks), item)
        items[:] = firsts.values()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    session.items.sort(key=compiling.is_unoptimised)  # Here, after any plugin has had its way.


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    gpu = hardware.target() if marker else hardware.H100
    target = marker.args[0] if marker and marker.args else dispatch.HOPPER
    needs_kernels = any(map(item.get_closest_marker, ("gpu", "interpreter", "lowering")))
    if needs_kernels and (obstacle := target.obstacle(gpu)):
        pytest.skip(obstacle)
    compiling.set_flags_for(item)
