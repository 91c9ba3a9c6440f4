"""Two ways to spend less on XLA, which compiles for most of the suite's time."""

import importlib.util
import os

import jax
import pytest

# XLA reads XLA_FLAGS once, unless they ask it to read them at every compilation.
_REREAD = "--xla_flags_reset=true"
# No LLVM optimisation, and XLA's older and simpler emitters, which no flag can turn off again.
_UNOPTIMISED = (
    "--xla_flags_reset=false --xla_backend_optimization_level=0 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)


def share_compiled_programs(default_folder):
    """Lets workers, subprocesses and later runs load what any of them has compiled."""
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(default_folder))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def allow_unoptimised():
    """Call it before JAX starts. With a GPU's plugin or the user's own flags, it does nothing."""
    if not importlib.util.find_spec("jax_plugins"):
        os.environ.setdefault("XLA_FLAGS", _REREAD)


def is_unoptimised(test):
    marks = {mark.name for mark in test.iter_markers()}
    return bool(marks & {"unoptimised", "interpreter"}) and "optimised" not in marks


def set_flags_for(test):
    """Stops optimising at the first test that does not need it, so those tests must come last."""
    flags = os.environ.get("XLA_FLAGS")
    if is_unoptimised(test) and flags == _REREAD:
        os.environ["XLA_FLAGS"] = _UNOPTIMISED
        jax.clear_caches()  # Each program holds memory maps, of which a process may have 65,530.
    elif not is_unoptimised(test) and flags == _UNOPTIMISED:
        pytest.fail("It needs the optimiser, which is off. Keep the tests' order: --dist load.")
