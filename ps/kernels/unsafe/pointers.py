"""Raw memory access for numba kernels.

A kernel that serves many tables at once cannot take each table's arrays as arguments, so it takes
their addresses. `floats_at(address)[i]` and its siblings index memory with no bounds check.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _pointer_to(scalar: Any) -> Any:
    def typer(_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(scalar)(types.int64), generate

    return intrinsic(typer)


def _prefetch(_context: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # These arguments ask for a read, into every level of the data cache.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.int64), generate


def _copy_bytes(_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to, from_ = (builder.inttoptr(one, ir.IntType(8).as_pointer()) for one in arguments[:2])
        cgutils.raw_memcpy(builder, to, from_, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _address_of(_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(array), generate


def lanes_beyond(builder: Any, vector: Any, bound: Any) -> Any:
    """Emit code for an int64 mask of the lanes that are NaN or larger in magnitude than `bound`.

    `bound` is a float32 given by its bits, under which NaN is the largest number.
    """
    lanes = vector.type.count
    words = ir.VectorType(ir.IntType(32), lanes)
    magnitudes = builder.and_(builder.bitcast(vector, words), words([0x7FFFFFFF] * lanes))
    first = builder.insert_element(words(None), bound, words.element(0))
    beyond = builder.icmp_signed(">", magnitudes, builder.shuffle_vector(first, first, words(None)))
    return builder.zext(builder.bitcast(beyond, ir.IntType(lanes)), ir.IntType(64))


floats_at = _pointer_to(types.float32)
ints_at = _pointer_to(types.int64)
uint32s_at = _pointer_to(types.uint32)
uint16s_at = _pointer_to(types.uint16)
bytes_at = _pointer_to(types.uint8)
prefetch: Any = intrinsic(_prefetch)  # It never faults, whatever the address.
address_of: Any = intrinsic(_address_of)
copy_bytes: Any = intrinsic(_copy_bytes)  # The two ranges may not overlap.
