"""Least-squares fitting of meta filters to trained filters.

The windows of one meta filter are equal wherever they overlap. So the filters are first assigned to square
grids, each next to those whose overlap matches it best, and then one meta filter is fitted to each grid.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dcnn.analysis.correlation import normalize_filters, slice_overlap

FIT_ITERATION_COUNT = 4

Position = tuple[int, int]


def assign_filters_to_grids(filters: Tensor, grid_size: int) -> Tensor:
    """Return filter indices of shape (meta filters, grid_size, grid_size).

    `filters` is (count, channels, height, width), and grid_size² must divide the count.
    """
    vertical, horizontal = _compute_overlap_cosine(filters, 1, 0), _compute_overlap_cosine(filters, 0, 1)
    cosines = {(1, 0): vertical, (-1, 0): vertical.T, (0, 1): horizontal, (0, -1): horizontal.T}
    # The filters with the best matches start grids first, before a worse match can take their neighbor.
    start_indices = np.argsort(-np.max([matrix.max(1) for matrix in cosines.values()], axis=0), stable=True)
    is_unassigned = np.ones(len(filters), dtype=bool)
    grids = [
        _fill_grid(index, grid_size, cosines, is_unassigned)
        for index in start_indices
        if is_unassigned[index]
    ]
    return torch.from_numpy(np.stack(grids))


def compute_fit_error(filters: Tensor, grids: Tensor) -> float:
    """Return the mean fraction of a filter's energy that its window of the fitted meta filter misses.

    Each filter may scale its window, as the batch norm after the layer can.
    """
    meta_filter_count, grid_size, _ = grids.shape
    kernel_size = filters.shape[-1]
    meta_size = kernel_size + grid_size - 1
    # (meta filter, tap, offset), the layout of fold and unfold
    targets = normalize_filters(filters).flatten(1)[grids.flatten(1)].transpose(1, 2).contiguous()
    scales = targets.new_ones(meta_filter_count, 1, grid_size**2)
    tiny = torch.finfo(targets.dtype).tiny
    for _ in range(FIT_ITERATION_COUNT):
        # Alternating least squares: the best meta filters for these scales, then the reverse.
        coverage = F.fold(scales.square().expand(-1, kernel_size**2, -1), meta_size, kernel_size)
        meta_filters = F.fold(targets * scales, meta_size, kernel_size) / coverage.clamp_min(tiny)
        windows = F.unfold(meta_filters, kernel_size)
        scales = (targets * windows).sum(1, True) / windows.square().sum(1, True).clamp_min(tiny)
    return (targets - scales * windows).square().sum(1).mean().item()


def _compute_overlap_cosine(filters: Tensor, row_shift: int, column_shift: int) -> np.ndarray:
    """Return a matrix whose [i, j] is the cosine of the overlap of filter i with the shifted filter j."""
    overlaps = slice_overlap(filters, row_shift, column_shift)
    fixed, shifted = (normalize_filters(taps.contiguous()).flatten(1) for taps in overlaps)
    return (fixed @ shifted.T).fill_diagonal_(-1).numpy()


def _fill_grid(
    start_index: int, grid_size: int, cosines: dict[Position, np.ndarray], is_unassigned: np.ndarray
) -> np.ndarray:
    """Fill one grid greedily from the filter `start_index`, and clear its filters in `is_unassigned`."""
    grid: dict[Position, int] = {}
    # For each position next to the grid, every filter's cosine with each assigned neighbor of the position.
    frontier: dict[Position, list[np.ndarray]] = {}
    position, filter_index = (0, 0), start_index
    while True:
        grid[position], is_unassigned[filter_index] = filter_index, False
        if len(grid) == grid_size**2:
            return np.array([index for _, index in sorted(grid.items())]).reshape(grid_size, grid_size)
        for (row_shift, column_shift), matrix in cosines.items():
            neighbor = (position[0] + row_shift, position[1] + column_shift)
            frontier.setdefault(neighbor, []).append(matrix[filter_index])
        rows, columns = (
            range(max(axis) - grid_size + 1, min(axis) + grid_size) for axis in zip(*grid, strict=True)
        )
        candidates = [p for p in frontier if p not in grid and p[0] in rows and p[1] in columns]
        mean_cosines = np.where(
            is_unassigned, [sum(frontier[p]) / len(frontier[p]) for p in candidates], -np.inf
        )
        candidate_index, filter_index = divmod(int(mean_cosines.argmax()), len(is_unassigned))
        position = candidates[candidate_index]
