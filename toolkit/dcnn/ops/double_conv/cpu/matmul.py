"""The matmul microkernel: a few rows times one panel of columns, accumulated in registers."""

import math
from collections.abc import Callable, Sequence

from dcnn.ops.codegen.control_flow import Variable, emit_for
from dcnn.ops.codegen.values import Index, Pointer, ceil_div, full, interleave, multiply_add
from dcnn.ops.double_conv.cpu.plan import Plan


class MatmulMicrokernel:
    """Multiplies by a matrix of `column_count` columns and at most `depth` rows, packed in column panels.

    `depth` counts words. A word is one accumulator-sized number, or the bfloat16 of two consecutive rows.

    Attributes:
        row_count: The number of left-hand rows that fit in the registers at once.
        panel_width: The number of columns in a panel.
        packed_size: The number of words in all panels.
    """

    def __init__(self, plan: Plan, column_count: int, depth: int) -> None:
        self.plan, self.column_count, self.depth = plan, column_count, depth
        register_count, vector_count = plan.processor.register_count, ceil_div(column_count, plan.lane_count)
        candidates = [n for n in ((4, 3, 5, 2) if register_count == 32 else (2, 3)) if n <= vector_count]
        vectors_per_panel = min(candidates or [1], key=lambda n: -vector_count % n)
        self.row_count = min((register_count - 1) // vectors_per_panel - 1, 8)
        self.panel_width = vectors_per_panel * plan.lane_count
        self.padded_column_count = ceil_div(column_count, self.panel_width) * self.panel_width
        self.packed_size = self.padded_column_count * depth

    def get_address(self, panels: Pointer, depth_index: Index, column: Index) -> Pointer:
        width = self.panel_width
        return panels + ((column // width * self.depth + depth_index) * width + column % width)

    def pack_rows(self, panels: Pointer, depth_index: Index, get_row: Callable[[Index], Pointer]) -> None:
        """Fill `depth_index` of `panels` from the matrix whose row i starts at `get_row(i)`."""
        rows = [get_row(depth_index * self.plan.pack_factor + i) for i in range(self.plan.pack_factor)]
        chunk_size = math.gcd(self.column_count, self.panel_width)
        for column in emit_for(self.column_count, step=chunk_size):
            words = interleave([(row + column).load_raw(chunk_size) for row in rows])
            self.get_address(panels, depth_index, column).view(self.plan.dtype).store(words)

    def multiply(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        outputs: Sequence[Pointer],
        depth: Index,
        stride: int = 1,
        accumulate: bool = False,
    ) -> None:
        """Store `rows @ panel` at `outputs`, or add it if `accumulate`. A row's words are `stride` apart."""
        lane_count, dtype = self.plan.lane_count, self.plan.accumulator_dtype
        offsets = range(0, self.panel_width, lane_count)
        accumulators = [[Variable(full(lane_count, 0, dtype)) for _ in offsets] for _ in rows]
        for k in emit_for(depth):
            right_vectors = [(panel + (k * self.panel_width + offset)).load(lane_count) for offset in offsets]
            for row, row_accumulators in zip(rows, accumulators, strict=True):
                left = (row.view(dtype) + k * stride).load(1).broadcast(lane_count)
                for right, accumulator in zip(right_vectors, row_accumulators, strict=True):
                    accumulator.set(multiply_add(left, right, accumulator.get(), self.plan.pack_factor == 2))
        write = Pointer.accumulate if accumulate else Pointer.store
        for output, row_accumulators in zip(outputs, accumulators, strict=True):
            for offset, accumulator in zip(offsets, row_accumulators, strict=True):
                write(output + offset, accumulator.get())
