"""Float32 vector arithmetic as LLVM instructions.

No instruction carries a fast-math flag, so LLVM neither fuses nor reorders them, and a result is
the same in any lane, at any vector length and on any CPU.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from llvmlite import binding, ir

from ps.kernels import bfloat16
from ps.kernels.trace import COMPARISONS, Node

Value: TypeAlias = Any  # This stands for an LLVM value; llvmlite has no type annotations.

FLOAT, HALF, WORD, LONG = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_INTRINSICS = {"sqrt": "llvm.sqrt", "absolute": "llvm.fabs"}

LINE = 64
_LINES_A_ROW = 8  # The CPU's own prefetcher takes over in a longer row.

_names = itertools.count()
# This lock guards the engine. Threads that first need a loop at the same time may each compile it,
# which is harmless, because compiled code is never freed.
_compiling = threading.Lock()


class Builder:
    """Writes and compiles one function of so many int64 arguments. Addresses are plain integers."""

    def __init__(self, arguments: int) -> None:
        kind = ir.FunctionType(ir.VoidType(), [LONG] * arguments)
        self._function = ir.Function(ir.Module(), kind, f"shardwell_loop_{next(_names)}")
        self.arguments: tuple[Value, ...] = self._function.args
        self.code = ir.IRBuilder(self._function.append_basic_block())

    def compile(self) -> int:
        """Finish the function, and return its address."""
        self.code.ret_void()
        with _compiling:
            module = binding.parse_assembly(str(self._function.module))
            module.verify()
            engine = _engine()
            engine.add_module(module)
            engine.finalize_object()
            return int(engine.get_function_address(self._function.name))

    def loop(
        self,
        start: Value,
        stop: Value,
        body: Callable[[Value, Value], Value],
        *,
        stride: int = 1,
        carried: Value = None,
    ) -> Value:
        """Emit `for i in range(start, stop, stride): carried = body(i, carried)`; return that."""
        code, entry = self.code, self.code.block
        test, inside, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        index, current = code.phi(LONG), None if carried is None else code.phi(carried.type)
        code.cbranch(code.icmp_signed("<", index, stop), inside, after)
        code.position_at_end(inside)
        following = body(index, current)
        index.add_incoming(start, entry)
        index.add_incoming(code.add(index, LONG(stride)), code.block)
        if current is not None:
            current.add_incoming(carried, entry)
            current.add_incoming(following, code.block)
        code.branch(test)
        code.position_at_end(after)
        return current

    def offset(self, address: Value, index: Value, size: int) -> Value:
        return self.code.add(address, self.code.mul(index, LONG(size)))

    def load(self, kind: Any, address: Value) -> Value:
        return self.code.load(self.code.inttoptr(address, kind.as_pointer()), align=1)

    def long_at(self, address: Value, index: Value) -> Value:
        return self.load(LONG, self.offset(address, index, 8))

    def store(self, value: Value, address: Value) -> None:
        self.code.store(value, self.code.inttoptr(address, value.type.as_pointer()), align=1)

    def prefetch(self, address: Value) -> None:
        pointer = self.code.inttoptr(address, ir.IntType(8).as_pointer())
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, WORD(0), WORD(3), WORD(1))

    def lanes(self, vector: Value, chosen: list[int]) -> Value:
        """Pick those lanes of `vector`. An index equal to its length picks a zero."""
        mask = ir.VectorType(WORD, len(chosen))(chosen)
        return self.code.shuffle_vector(vector, vector.type(None), mask)

    def spread(self, vector: Value, count: int) -> Value:
        """Repeat a vector of one lane `count` times. One that has `count` lanes stays as it is."""
        return vector if vector.type.count == count else self.lanes(vector, [0] * count)

    def repeated(self, scalar: Value, count: int) -> Value:
        return self.spread(self.code.bitcast(scalar, ir.VectorType(scalar.type, 1)), count)

    def compute(self, node: Node, known: Mapping[Node, Value], count: int) -> Value:
        """Emit an operation on `count` lanes, whose arguments are all in `known`."""
        code, name = self.code, node.operation
        inputs = [self.spread(known[argument], count) for argument in node.arguments]
        if name == "constant":
            return code.bitcast(_words(node.index, count), ir.VectorType(FLOAT, count))
        if name in _ARITHMETIC:
            return getattr(code, _ARITHMETIC[name])(*inputs)
        if name in COMPARISONS:
            compare = code.fcmp_unordered if name == "not_equal" else code.fcmp_ordered
            return compare(COMPARISONS[name], *inputs)
        if name in _INTRINSICS:
            return self._call(f"{_INTRINSICS[name]}.v{count}f32", inputs[0].type, *inputs)
        return code.select(*inputs) if name == "where" else code.fneg(*inputs)

    def widen(self, halves: Value) -> Value:
        count = halves.type.count
        words = self.code.zext(halves, ir.VectorType(WORD, count))
        return self.code.bitcast(
            self.code.shl(words, _words(16, count)), ir.VectorType(FLOAT, count)
        )

    def round_stochastic(self, values: Value, noise: Value, column: Value) -> Value:
        """As `bfloat16.round_stochastic`, for the part of a row that starts at `column`."""
        code, count = self.code, values.type.count
        seed = code.trunc(code.xor(noise, code.lshr(noise, LONG(32))), WORD)
        first = code.add(seed, code.mul(code.trunc(column, WORD), WORD(bfloat16.COLUMN_STRIDE)))
        strides = [lane * bfloat16.COLUMN_STRIDE % 2**32 for lane in range(count)]
        x = self.repeated(first, count)
        x = code.add(x, x.type(strides))
        for shift, mix in ((16, bfloat16.FIRST_MIX), (15, bfloat16.SECOND_MIX)):
            x = code.mul(code.xor(x, code.lshr(x, _words(shift, count))), _words(mix, count))
        for beyond, bound in ((">", bfloat16.LARGEST), ("<", -bfloat16.LARGEST)):
            limit = values.type([bound] * count)
            values = code.select(code.fcmp_ordered(beyond, values, limit), limit, values)
        bits = code.add(code.bitcast(values, x.type), code.lshr(x, _words(16, count)))
        return code.trunc(code.lshr(bits, _words(16, count)), ir.VectorType(HALF, count))

    def _call(self, name: str, result: Any, *arguments: Value) -> Value:
        module = self.code.module
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.code.call(function, arguments)


def line_offsets(row_bytes: int) -> list[int]:
    """Where to prefetch, so as to touch each cache line that the start of a row may lie on."""
    offsets = list(range(0, row_bytes, LINE))
    if row_bytes % LINE and LINE % row_bytes:
        offsets.append(row_bytes - 1)
    return offsets[:_LINES_A_ROW]


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(),
        features=binding.get_host_cpu_features().flatten(),
        opt=3,
        jit=True,
    )
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def _words(value: int, count: int) -> Value:
    return ir.VectorType(WORD, count)([value] * count)
