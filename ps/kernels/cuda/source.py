"""The CUDA source of every kernel: the fixed ones, and one fused kernel for each rule."""

import functools
from pathlib import Path

from ps.kernels import bfloat16
from ps.kernels.trace import ARITHMETIC, COMPARISONS, Node, Pass, Trace, trace
from ps.optim.step import Rule

WARP = 32
# These ask for IEEE arithmetic, operation by operation, so that a GPU computes what a CPU does.
OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

_EXPRESSIONS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in (ARITHMETIC | COMPARISONS).items()},
    "sqrt": "sqrtf({})",
    "absolute": "fabsf({})",
    "negative": "-{}",
    "where": "{} ? {} : {}",
}

# A *run* is all the occurrences of one slot: positions order[starts[r]] up to order[starts[r + 1]].
# Without `order` each position is a run of its own, and without `slots` its slot is first + r.
_UPDATE = """
extern "C" __global__ void update(ROWS, i64 width, const i64* slots, i64 first, const i64* order,
    const i64* starts, const float* values, const i64* noise, i64* alarm,
    i64 count{arguments}) {{
  if (thread_index() >= count) return;
  const i64 run = thread_index() / {threads}, {place} = thread_index() % {threads};
  const i64 begin = order ? starts[run] : run, end = order ? starts[run + 1] : run + 1;
  for (i64 turn = begin; turn < end; ++turn) {{
    const i64 k = order ? order[turn] : turn;
    const i64 slot = slots ? slots[k] : first + k;
    if (slot < 0) return;
    char* row = ROW(slot);
    {body}
  }}
}}
"""


def fixed_source() -> str:
    return _common() + _file("kernels.cu")


@functools.cache
def update_source(rule: Rule) -> str:
    """The source of the rule's kernel.

    Its last arguments are the offset of each state column in a row, then the coefficients.
    """
    traced = trace(rule)
    offsets = [f", i64 offset{index}" for index in range(1, len(traced.wide))]
    coefficients = [f", float c{index}" for index in range(len(rule.coefficients))]
    return _common() + _UPDATE.format(
        arguments="".join(offsets + coefficients),
        threads="width" if traced.elementwise else "WARP",
        place="j" if traced.elementwise else "lane",
        body="\n    ".join(_Body(traced).lines()),
    )


def _file(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


def _common() -> str:
    words = ("COLUMN_STRIDE", "FIRST_MIX", "SECOND_MIX")
    lines = [f"#define {name} {getattr(bfloat16, name):#x}u\n" for name in words]
    return "".join([*lines, f"#define LARGEST {bfloat16.LARGEST!r}f\n", _file("common.cuh")])


class _Body:
    """Writes the statements that update a row once.

    They run on a thread for each element, or on a warp if the rule needs the whole row.
    """

    def __init__(self, traced: Trace) -> None:
        self._traced = traced
        self._names: dict[Node, str] = {}

    def lines(self) -> list[str]:
        traced = self._traced
        *sums, last = traced.passes
        lines = [line for each in sums for line in self._sum(each)]
        lines += self._define(last.once)
        lines += self._along_row([*self._define(last.each), *self._stores(wide=True)])
        if narrow := self._stores(wide=False):
            # All lanes have read the row's own state before one lane writes it, and see it after.
            lines += ["__syncwarp();", "if (lane == 0) {", *narrow, "}", "__syncwarp();"]
        return lines

    def _sum(self, sweep: Pass) -> list[str]:
        assert sweep.mean is not None
        total, term = self._name(sweep.mean), self._name(sweep.mean.arguments[0])
        return [
            *self._define(sweep.once),
            f"float {total} = 0.0f;",
            *self._along_row([*self._define(sweep.each), f"{total} += {term};"]),
            f"{total} = warp_sum({total}) / (float)width;",
        ]

    def _along_row(self, lines: list[str]) -> list[str]:
        if self._traced.elementwise:
            return lines
        return ["for (i64 j = lane; j < width; j += WARP) {", *(f"  {x}" for x in lines), "}"]

    def _stores(self, wide: bool) -> list[str]:
        weight, *state = map(self._name, self._traced.results)
        lines = [f"store_weight(row, j, {weight}, noise, k, alarm);"] if wide else []
        for index, name in enumerate(state, 1):
            if self._traced.wide[index] == wide:
                lines.append(f"{_state(index, wide)} = {name};")
        return lines

    def _define(self, nodes: list[Node]) -> list[str]:
        return [f"const auto {self._name(node)} = {self._expression(node)};" for node in nodes]

    def _expression(self, node: Node) -> str:
        match node.operation:
            case "column" if node.index == 0:
                return "load(row, j, noise != nullptr)"
            case "column":
                return _state(node.index, node.wide)
            case "gradient":
                return "values[k * width + j]"
            case "coefficient":
                return f"c{node.index}"
            case "constant":
                return f"__uint_as_float({node.index:#x}u)"
        return _EXPRESSIONS[node.operation].format(*map(self._name, node.arguments))

    def _name(self, node: Node) -> str:
        return self._names.setdefault(node, f"x{len(self._names)}")


def _state(index: int, wide: bool) -> str:
    return f"((float*)(row + offset{index}))[{'j' if wide else 0}]"
