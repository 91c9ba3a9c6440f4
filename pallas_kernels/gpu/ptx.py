"""What the product's kernels need and Pallas does not offer, written in Mosaic GPU and PTX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu.ring import Index, Ref
from pallas_kernels.tiers import CHUNK_BYTES

THREADS = 128
_ONE_EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
_CORNER = (plgpu.Layout.WG_SPLAT(()),) * 2  # The types of a row and a column.
# jax 0.12 must be told that a kernel's input is only read, and jax 0.11 cannot be.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
_INPUT = plgpu.RefType(**_READ_ONLY)


def copy_async(matrix: Ref, row: Index, column: Index, panel: Ref) -> None:
    """Starts to copy the part of `matrix` from (`row`, `column`) on into a swizzled `panel`.

    Beyond the matrix's edges lie zeros. Pallas's own `cp.async` has no such fill, and copies only
    from matrices that are made of whole tiles. `column` and the length of a row must be multiples
    of 16 bytes.
    """
    (height, width), (rows, columns) = panel.shape, matrix.shape
    chunk = CHUNK_BYTES // panel.dtype.itemsize  # The elements that a thread copies at a time.
    across = width // chunk  # The threads that copy one row.
    assert height * across % THREADS == 0
    swizzle = plgpu.SwizzleTransform(across * CHUNK_BYTES)  # type: ignore[abstract]

    @plgpu.inline_mgpu(arg_types=(_INPUT, *_CORNER, plgpu.RefType((swizzle,))))
    def copy(_: Any, matrix: Any, row: Any, column: Any, panel: Any) -> None:
        thread, int32 = _unsigned(mgpu.thread_idx()), ir.IntegerType.get_signless(32)
        row = _unsigned(_value(row)) + thread // across
        column = _unsigned(_value(column)) + thread % across * chunk
        source = _wide(row) * columns + _wide(column)
        # The swizzle XORs a chunk's place with the number of its 128-byte line.
        destination = (thread ^ (thread // 8 % across)) * chunk
        for i in range(0, height, THREADS // across):
            is_inside = _value((row + i < rows) & (column < columns))
            bytes_read = arith.select(is_inside, mgpu.c(CHUNK_BYTES, int32), mgpu.c(0, int32))
            to = llvm.ptrtoint(int32, _pointer(panel, destination, i * width))
            text = f"cp.async.cg.shared.global [$0], [$1], {CHUNK_BYTES}, $2;"
            _assembly(text, "r,l,r,", to, _pointer(matrix, source, i * columns), bytes_read)

    copy(matrix, jnp.int32(row), jnp.int32(column), panel)


def thread_numbers() -> jax.Array:
    """Returns 0 to 127, in an array of which each thread of the warpgroup holds one element."""
    return plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=_ONE_EACH)


def copy_chunks(
    stack: Ref,
    row: jax.Array,
    column: jax.Array,
    buffer: Ref,
    place: jax.Array,
    sizes: Sequence[jax.Array],
    stride: int,
) -> None:
    """Has each thread start to copy chunks, `stride` values apart. Arrays are as `thread_numbers`.

    Its first chunk is at (`row`, `column`), with rows counted over all of `stack`, and goes to
    value number `place` of `buffer`. So many bytes as `sizes` says are read of each chunk, and the
    rest become zeros. A chunk of negative size is left out.
    """
    itemsize = stack.dtype.itemsize
    copies = (
        f"""setp.ge.s32 wanted, ${5 + i}, 0;
        @wanted cp.async.cg.shared.global [to+{skip}], [from+{skip}], {CHUNK_BYTES}, ${5 + i};"""
        for i, skip in enumerate(range(0, len(sizes) * stride * itemsize, stride * itemsize))
    )
    text = f"""{{
        .reg .pred wanted; .reg .b64 from; .reg .b32 to;
        cvt.s64.s32 from, $3;
        mad.wide.s32 from, $2, {stack.shape[-1]}, from;
        mad.lo.s64 from, from, {itemsize}, $0;
        mad.lo.s32 to, $4, {itemsize}, $1;
        {" ".join(copies)}
    }}"""
    arrays = row, column, place, *sizes

    @plgpu.inline_mgpu(arg_types=(_INPUT, plgpu.RefType(), *[_ONE_EACH] * len(arrays)))
    def copy(_: Any, stack: ir.Value, buffer: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        to = llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(buffer))
        numbers = [vector.extract(_value(array), [], [0]) for array in arrays]
        _assembly(text, "l,r," + "r," * len(numbers), utils.memref_ptr(stack), to, *numbers)

    copy(stack, buffer, *arrays)


def commit_copies() -> None:
    """Makes one group of the copies that this thread has started since its last group."""
    plgpu.inline_mgpu()(lambda _: _assembly("cp.async.commit_group;"))()


def wait_for_copies(pending: int) -> None:
    """Waits until the copies of all threads are done, but for their latest `pending` groups."""
    plgpu.inline_mgpu()(lambda context: context.await_cp_async_copy(pending))()


def synchronise() -> None:
    """Waits for all threads of the program."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def pair(x: jax.Array, scalars: Any, pairs: Any) -> jax.Array:
    """Casts `x` between two layouts that differ only in having one or two elements in a vector."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=pairs)

    @plgpu.inline_mgpu(arg_types=(scalars,), return_type=result)
    def cast(_: Any, x: Any) -> Any:
        layout = pairs.to_mgpu()
        registers = np.empty(layout.registers_shape(x.shape), object)
        for i, (first, second) in enumerate(x.registers.reshape(-1, 2)):
            registers.flat[i] = vector.shuffle(first, second, [0, 1])
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=x.is_signed)

    return cast(x)


def store_inside(matrix: Ref, row: Index, column: Index, tile: jax.Array, layout: Any) -> None:
    """Stores `tile` in `matrix` from (`row`, `column`) on, but for what lies beyond its edges."""
    rows, columns = matrix.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *_CORNER, layout))
    def store(_: Any, matrix: Any, row: Any, column: Any, tile: Any) -> None:
        index, below = ir.IndexType.get(), arith.CmpIPredicate.ult
        corner = [arith.index_castui(index, _value(x)) for x in (row, column)]

        @tile.foreach
        def store_element(element: ir.Value, offsets: Any) -> None:
            i, j = map(arith.addi, corner, offsets)
            has_row = arith.cmpi(below, i, mgpu.c(rows, index))
            with mgpu.when(arith.andi(has_row, arith.cmpi(below, j, mgpu.c(columns, index)))):
                memref.store(element, matrix, [i, j])

    store(matrix, jnp.int32(row), jnp.int32(column), tile)


def _unsigned(value: ir.Value) -> Any:
    """Returns a thread's own integer as an array, which has Python's operators."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def _value(scalar: Any) -> ir.Value:
    return scalar.registers.item()


def _wide(scalar: Any) -> Any:
    return scalar.astype(ir.IntegerType.get_signless(64), is_signed=False)


def _pointer(ref: Any, offset: Any, constant: int) -> ir.Value:
    """Returns the address of the element `offset + constant` of `ref`."""
    elements = _value(offset + constant)
    return utils.getelementptr(utils.memref_ptr(ref), [elements], ref.type.element_type)


def _assembly(text: str, constraints: str = "", *operands: ir.Value) -> None:
    void = ir.Type.parse("!llvm.void")
    llvm.inline_asm(void, list(operands), text, constraints + "~{memory}", has_side_effects=True)
