"""All that `hrm` and `benchmarks` may use beside the public names. It is not for users."""

from flyte_jax._cli import terminal
from flyte_jax._cli.parser import Parser
from flyte_jax._cli.terminal import printable
from flyte_jax._files import atomic
from flyte_jax._files.checkpoint import open_checkpoint
from flyte_jax._files.excerpt import excerpt
from flyte_jax._files.names import Filter, named_leaves
from flyte_jax._measure.cases import Case, Operand, checked_error, exact_product, store, values
from flyte_jax._measure.contenders import BF16X3, Contender, dot, float32_products, ours
from flyte_jax._measure.search import device_for, rankings, search_order, summary
from flyte_jax._measure.sweep import WORKERS, Result, Trial, build, hopper_gpu, log_entries, sweep
from flyte_jax._measure.timing import CompiledCall, host_times, machine, measure_kernels, take_turns

__all__ = [
    "BF16X3",
    "WORKERS",
    "Case",
    "CompiledCall",
    "Contender",
    "Filter",
    "Operand",
    "Parser",
    "Result",
    "Trial",
    "atomic",
    "build",
    "checked_error",
    "device_for",
    "dot",
    "exact_product",
    "excerpt",
    "float32_products",
    "hopper_gpu",
    "host_times",
    "log_entries",
    "machine",
    "measure_kernels",
    "named_leaves",
    "open_checkpoint",
    "ours",
    "printable",
    "rankings",
    "search_order",
    "store",
    "summary",
    "sweep",
    "take_turns",
    "terminal",
    "values",
]
