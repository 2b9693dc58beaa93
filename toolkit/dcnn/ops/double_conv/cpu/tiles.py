"""Partitioning of a batch into tiles that fit in a cache with their halo. Small images share a tile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dcnn.ops.codegen.control_flow import emit_for
from dcnn.ops.codegen.values import Value, ceil_div, minimum, to_index, where
from dcnn.ops.double_conv.geometry import Pair


class Tiling:
    """Tiles whose buffer holds at most `capacity` pixels, halo included."""

    def __init__(self, batch_size: Value, height: Value, width: Value, halo: Pair, capacity: int) -> None:
        self.batch_size, self.height, self.width, self.halo = batch_size, height, width, halo
        self.tile_width = _get_balanced_chunk_size(width, to_index(math.isqrt(capacity) - halo[1]))
        self.row_stride = self.tile_width + halo[1]
        self.tile_height = _get_balanced_chunk_size(height, to_index(capacity) // self.row_stride - halo[0])
        self.image_stride = (self.tile_height + halo[0]) * self.row_stride
        self.images_per_tile = to_index(capacity) // self.image_stride
        self.grid_width = ceil_div(width, self.tile_width)
        self.grid_height = ceil_div(height, self.tile_height)
        self.tile_count = ceil_div(batch_size, self.images_per_tile) * self.grid_height * self.grid_width

    def get_tile(self, index: Value) -> "Tile":
        first_image = index // (self.grid_width * self.grid_height) * self.images_per_tile
        top = index // self.grid_width % self.grid_height * self.tile_height
        left = index % self.grid_width * self.tile_width
        image_count = minimum(self.images_per_tile, self.batch_size - first_image)
        height = minimum(self.tile_height, self.height - top)
        width = minimum(self.tile_width, self.width - left)
        return Tile(self, first_image, top, left, image_count, height, width)

    def iter_shard(self, shard: Value, shard_count: Value) -> Iterator["Tile"]:
        """Loop over one of `shard_count` contiguous ranges of tiles."""
        stop = self.tile_count * (shard + 1) // shard_count
        for index in emit_for(stop, start=self.tile_count * shard // shard_count):
            yield self.get_tile(index)


@dataclass
class Tile:
    """The same rectangle in `image_count` consecutive images."""

    tiling: Tiling
    first_image: Value
    top: Value
    left: Value
    image_count: Value
    height: Value
    width: Value

    @property
    def pixel_count(self) -> Value:
        return self.image_count * self.height * self.width

    def iter_pixels(self) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each pixel's index in the tile, its index in the batch, and its patch's buffer index."""
        tiling = self.tiling
        for image, row, column in self._iter_coordinates((0, 0)):
            batch_row = (self.first_image + image) * tiling.height + self.top + row
            batch_index = batch_row * tiling.width + self.left + column
            tile_index = (image * self.height + row) * self.width + column
            yield tile_index, batch_index, self._get_buffer_index(image, row, column)

    def iter_buffer(self, height: Value, width: Value, padding: Pair) -> Iterator[tuple[Value, Value, Value]]:
        """Yield (buffer index, batch index, in_bounds) for the tile and its halo.

        The batch has images of `height` × `width`. In their `padding`, in_bounds is false and the index is 0.
        """
        for image, row, column in self._iter_coordinates(self.tiling.halo):
            i, j = self.top + row - padding[0], self.left + column - padding[1]
            in_bounds = (i >= 0) & (i < height) & (j >= 0) & (j < width)
            batch_index = where(in_bounds, ((self.first_image + image) * height + i) * width + j, 0)
            yield self._get_buffer_index(image, row, column), batch_index, in_bounds

    def _iter_coordinates(self, halo: Pair) -> Iterator[tuple[Value, Value, Value]]:
        for image in emit_for(self.image_count):
            for row in emit_for(self.height + halo[0]):
                for column in emit_for(self.width + halo[1]):
                    yield image, row, column

    def _get_buffer_index(self, image: Value, row: Value, column: Value) -> Value:
        return image * self.tiling.image_stride + row * self.tiling.row_stride + column


def _get_balanced_chunk_size(total_size: Value, max_size: Value) -> Value:
    return ceil_div(total_size, ceil_div(total_size, max_size))
