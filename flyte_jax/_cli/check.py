"""`flyte-jax check`: checks and times every back end on this device, and prints a report."""

import contextlib
import dataclasses
import os
import platform
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, get_args

import jax

import flyte_jax as fj
from flyte_jax._cli.terminal import printable
from flyte_jax._measure.cases import Case, Operand, checked_error, exact_product, values
from flyte_jax._measure.contenders import Contender, float32_products, ours
from flyte_jax._measure.sweep import local_device
from flyte_jax._measure.timing import CompiledCall, measure_kernels
from pallas_kernels import hardware
from pallas_kernels.dispatch import Implementation

_COLUMNS = "  {:<30} {:>7} {:>7} {:>12} {:>7}  {}"
_REFUSAL = re.compile(r"cannot run here: (.*)\. Leave out")


class Product(NamedTuple):
    """A case, the precisions at which it is checked, and whether its data is all positive."""

    case: Case
    precisions: tuple[str, ...] = ("high",)
    positive: bool = False


@dataclasses.dataclass
class Row:
    """A contender's line of the report. One that has a `failure` is not timed."""

    name: str
    is_ours: bool = True
    contender: Contender | None = None
    error: float | None = None
    microseconds: float | None = None
    failure: str = ""

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Makes an exception this row's failure."""
        try:
            yield
        except Exception as error:
            self.failure = _anonymous(error)


def check() -> bool:
    """Prints the report, a product at a time, and returns whether every back end passed."""
    device = local_device()
    print(*_header(device), "", sep="\n")
    print(_COLUMNS.format("", "error", "limit", "microseconds", "speed", "result"), flush=True)
    checked: list[Row] = []
    refusals: dict[str, str] = {}
    for product in products(small=device.platform == "cpu"):
        print(f"{product.case}{', all positive' * product.positive}", flush=True)
        rows = [row for p in product.precisions for row in _back_ends(product.case.at(p), refusals)]
        checked += rows
        baselines = float32_products(product.case, device.capability >= hardware.AMPERE)
        others = [Row(name, False, contender) for name, contender in baselines.items()]
        _measure(product, rows + others)
        print(*(_line(row, others[0]) for row in rows + others), sep="\n", flush=True)
    print()
    for name, reason in refusals.items():
        print(f"{name} was left out where it does not apply: {reason}.")
    failed = sum(bool(row.failure) for row in checked)
    print(f"{len(checked) - failed} of {len(checked)} checks passed.")
    return not failed


def products(small: bool) -> list[Product]:
    """Returns the products to check. Each has the 1,024 outputs that the contract asks for."""
    # At full size, the weight of the first eight is larger than any L2 cache.
    k, n, vocabulary, long_k, large = (
        (128, 1024, 257, 8192, 256) if small else (8192, 8192, 50_257, 65_536, 4096)
    )
    return [
        *(
            Product(Case(m, k, n, "float32", transposed=transposed))
            for m in (1, 16, 64, 128)
            for transposed in (False, True)
        ),
        Product(Case(37, k // 4 + 5, n // 4 + 3, transposed=True)),
        Product(Case(16, 768, vocabulary, "float32")),
        Product(Case(32, long_k, 64), positive=True),
        # The result is so large that cuBLAS does not split K, which would shorten its runs.
        Product(Case(large // 2, large // 2, large // 2, "float32", "float32"), positive=True),
        Product(Case(large, large, large), ("high", "fast", "tensorfloat32", "highest")),
    ]


def _header(device: hardware.Device) -> list[str]:
    versions = f"flyte-jax {fj.__version__}, jax {jax.__version__}"
    if cuda := re.search(r"cuda (\d+)", jax.local_devices()[0].client.platform_version):
        versions += f", CUDA {int(cuda[1]) // 1000}.{int(cuda[1]) % 1000 // 10}"
    record = device.name
    if device.platform == "cuda":
        record += ": compute capability {}.{}, ".format(*device.capability)
        record += f"{device.cores} cores, {device.smem_bytes // 1024} KiB of SMEM"
    elif device.platform == "cpu":
        record = "CPU: JAX has no GPU here, so the sizes are small and no kernel runs"
    return [
        f"{versions}, Python {platform.python_version()}",
        record,
        "Errors are against NumPy in float64. A speed of 2 is twice that of XLA float32.",
    ]


def _back_ends(case: Case, refusals: dict[str, str]) -> Iterator[Row]:
    """Yields the default, and then each other back end that applies. Notes why the rest do not."""
    suffix = "" if case.precision == "high" else f", {case.precision}"
    default, row = None, Row(f"default{suffix}")
    with row.attempt():
        default = case.explain().implementation
        row.name = f"{default}{suffix} (default)"
        row.contender = ours(case)
    yield row
    for name in (name for name in get_args(Implementation) if name != default):
        row = Row(f"{name}{suffix}")
        try:
            row.contender = ours(case, implementation=name)
        except Exception as error:
            if refusal := _REFUSAL.search(str(error)):
                refusals.setdefault(name, refusal[1])
                continue
            row.failure = _anonymous(error)
        yield row


def _measure(product: Product, rows: Sequence[Row]) -> None:
    """Compiles the rows side by side, checks each one's whole result, and times those that pass."""
    case, calls = product.case, {}
    try:
        with ThreadPoolExecutor() as pool:
            programs = [
                (row, row.contender, pool.submit(_compile, case, row.contender))
                for row in rows
                if row.contender
            ]
            stored, plain = jax.jit(_operands, static_argnums=0)(product)
            exact = exact_product(*case.oriented(*jax.device_get(plain)))
        for row, contender, program in programs:
            with row.attempt():
                call = CompiledCall(program.result(), stored if row.is_ours else plain)
                row.error = checked_error(call(), exact, contender.tolerance, "The result")
                calls[row.name] = call
        times = measure_kernels(calls, rounds=3)
    except Exception as error:  # After a fault on the GPU, even making the operands fails.
        for row in rows:
            row.failure = row.failure or _anonymous(error)
        return
    for row in rows:
        row.microseconds = times.get(row.name)


def _compile(case: Case, contender: Contender) -> jax.stages.Compiled:
    kept = jax.eval_shape(lambda: [contender.keep(x) for x in case.random_operands()])
    return jax.jit(contender.multiply).lower(*kept).compile()


def _operands(product: Product) -> tuple[Sequence[Operand], Sequence[jax.Array]]:
    """Returns the operands as they are stored, and their values as float32."""
    stored = product.case.random_operands(product.positive)
    return stored, [values(x) for x in stored]


def _line(row: Row, float32: Row) -> str:
    time, baseline = row.microseconds, float32.microseconds
    if row.failure:
        result = f"{'FAILED' if row.is_ours else 'not timed'}: {row.failure}"
    else:
        result = f"ok: {row.contender.implementation}" if row.is_ours and row.contender else ""
    cells = (
        "-" if row.error is None else f"{row.error:.1e}",
        f"{row.contender.tolerance:.0e}" if row.contender else "-",
        f"{time:,.1f}" if time else "-",
        f"{baseline / time:.2f}" if time and baseline else "-",
    )
    return _COLUMNS.format(row.name, *cells, result).rstrip()


def _anonymous(error: Exception) -> str:
    """Returns an error as one line, without paths or the names of this host and user."""
    text = re.sub(r"\S*[/\\]\S*", "<path>", " ".join(str(error).split()))
    for name in filter(None, [platform.node(), os.path.basename(os.path.expanduser("~"))]):
        text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text)
    return printable(f"{type(error).__name__}: {text:.300}")
