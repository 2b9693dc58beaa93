"""The sizes of a double convolution and its decomposition into shared taps, from which all kernels derive.

A tap is one position of a meta filter, numbered row by row. Windows overlap, so they share taps: with T[t]
the product of tap t with every pixel of the padded image, the window whose top-left tap is c has the response

    response[c][i, j] = Σ T[c + shift][i + row, j + column]      over (row, column, shift) in `terms`.

That takes z′² products where expanding the windows takes (z′ − z + 1)² z². A window is named by its corner c.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

Pair = tuple[int, int]


class TapGroup(NamedTuple):
    """A rectangle of taps that lie in the same windows, so that their products can be summed first."""

    taps: tuple[int, ...]
    windows: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """The sizes of a layer that do not depend on its input. Pairs are (rows, columns)."""

    meta: Pair
    kernel: Pair
    pool: Pair
    padding: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    conv_groups: int = 1

    @staticmethod
    def from_sizes(*sizes: Sequence[int], conv_groups: int = 1) -> "Geometry":
        """Return the shared instance, with its cached tables, for pairs in the order of the fields."""
        return _create_geometry(
            *((int(rows), int(columns)) for rows, columns in sizes), conv_groups=conv_groups
        )

    @property
    def tap_count(self) -> int:
        return self.meta[0] * self.meta[1]

    @property
    def offsets(self) -> Pair:
        """The rows and columns of windows in a meta filter."""
        return self.meta[0] - self.kernel[0] + 1, self.meta[1] - self.kernel[1] + 1

    @property
    def pool_grid(self) -> Pair:
        """The rows and columns of pools in a meta filter."""
        return self.offsets[0] // self.pool[0], self.offsets[1] // self.pool[1]

    @property
    def member_count(self) -> int:
        """The number of windows in a pool."""
        return self.pool[0] * self.pool[1]

    @property
    def is_pooled(self) -> bool:
        return self.pool != (1, 1)

    @property
    def can_share_taps(self) -> bool:
        return self.stride == self.dilation == (1, 1) and self.conv_groups == 1

    @property
    def expanded_product_count(self) -> int:
        """The multiply-adds of the expanded form, per meta filter, input channel and output pixel."""
        return len(self.windows) * len(self.terms)

    @property
    def product_count(self) -> int:
        """Like `expanded_product_count`, but with shared taps if the geometry allows them."""
        return self.tap_count if self.can_share_taps else self.expanded_product_count

    @property
    def halo(self) -> Pair:
        """How far a patch of the image reaches beyond its first pixel."""
        return self.dilation[0] * (self.kernel[0] - 1), self.dilation[1] * (self.kernel[1] - 1)

    @cached_property
    def growth(self) -> Pair:
        """The output's height and width minus the input's, at stride 1."""
        return 2 * self.padding[0] - self.halo[0], 2 * self.padding[1] - self.halo[1]

    def get_output_size(self, input_size: Sequence[int]) -> Pair:
        height, width = ((input_size[i] + self.growth[i] - 1) // self.stride[i] + 1 for i in (0, 1))
        return height, width

    @cached_property
    def terms(self) -> tuple[tuple[int, int, int], ...]:
        """For each position in a window: its row, its column, and how many taps it lies past the corner."""
        return tuple((i, j, i * self.meta[1] + j) for i, j in product(*map(range, self.kernel)))

    @cached_property
    def pools(self) -> tuple[tuple[int, ...], ...]:
        """The windows behind each output channel of a meta filter. Of equal responses, the first wins."""
        starts = product(range(0, self.offsets[0], self.pool[0]), range(0, self.offsets[1], self.pool[1]))
        members = list(product(*map(range, self.pool)))
        return tuple(tuple((a + i) * self.meta[1] + b + j for i, j in members) for a, b in starts)

    @cached_property
    def windows(self) -> tuple[int, ...]:
        return tuple(sorted(corner for pool in self.pools for corner in pool))

    @cached_property
    def tap_groups(self) -> tuple[TapGroup, ...]:
        windows_by_tap = defaultdict(list)
        for corner, (_, _, shift) in product(self.windows, self.terms):
            windows_by_tap[corner + shift].append(corner)
        taps_by_windows = defaultdict(list)
        for tap in range(self.tap_count):
            taps_by_windows[tuple(windows_by_tap[tap])].append(tap)
        return tuple(TapGroup(tuple(taps), windows) for windows, taps in taps_by_windows.items())

    @cached_property
    def window_groups(self) -> dict[int, tuple[int, ...]]:
        """For each window, the indices of the tap groups that make it up."""
        return {
            window: tuple(index for index, group in enumerate(self.tap_groups) if window in group.windows)
            for window in self.windows
        }


_create_geometry = cache(Geometry)
