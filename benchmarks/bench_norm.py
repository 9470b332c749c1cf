"""The norms in bf16, with a copy of the same bytes as the floor."""

import sys

from . import norms
from .floors import traffic_floors
from .harness.cli import main
from .harness.spec import Benchmark, Contender

ROWS = [1, 8, 32, 512, 4096, 32768]
WIDTHS = [2880, 4096, 5120, 7168, 8192, 16384]
OTHER_FORMS = [
    "gemma_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "rmsnorm_quant",
    "fused_add_rmsnorm_quant",
    "layernorm",
    "layernorm_quant",
]


def contenders(rows: int, form: str = "rmsnorm", width: int = 4096, **layout) -> list[Contender]:
    problem = norms.Norm(form, rows, width, **layout)
    makers = (norms.our_call, norms.flashinfer, norms.pytorch, norms.triton)
    return [make(problem) for make in makers] + traffic_floors(problem.bytes, copy=True)


def per_head(rows: int) -> list[Contender]:
    return contenders(rows, width=128, per_head=True)


def _by_rows(rows: int, **_: object) -> str:
    return "up to 32 rows" if rows <= 32 else "from 4096 rows" if rows >= 4096 else "in between"


BENCHMARKS = [
    Benchmark(
        "norm",
        {"form": ["rmsnorm", "fused_add_rmsnorm"], "width": WIDTHS, "rows": ROWS},
        contenders,
        along="rows",
        group=_by_rows,
    ),
    Benchmark("norm_per_head", {"rows": ROWS}, per_head, group=_by_rows),
    Benchmark(
        "norm_forms", {"form": OTHER_FORMS, "rows": [1, 32, 4096]}, contenders, group=_by_rows
    ),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
