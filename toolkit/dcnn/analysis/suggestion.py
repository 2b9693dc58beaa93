"""Choosing each layer's number and size of meta filters from a trained CNN, under a budget of weights."""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from dcnn.analysis.correlation import correlate, find_spatial_layers, get_filters
from dcnn.analysis.meta_filter_fit import assign_filters_to_grids, compute_fit_error
from dcnn.errors import UserError
from dcnn.layers.maxout import MaxoutConv2d

# The paper's largest meta filter, 10×10 for 3×3 filters, has this many windows along a side.
MAX_GRID_SIZE = 8

# The cost of a layer's weight ratio, relative to its fit error. Unrelated filters lose about the same
# fraction of energy as of weights, so only sharing with a much lower error is chosen without need.
WEIGHT_PENALTY = 0.1


@dataclass(frozen=True)
class LayerChoice:
    """One way to build a layer of `out_channels` output channels."""

    name: str
    out_channels: int
    in_channels: int
    kernel_size: int
    meta_size: int
    pool_size: int = 1
    fit_error: float = 0.0

    @property
    def meta_filter_count(self) -> int:
        return self.out_channels // ((self.meta_size - self.kernel_size + 1) // self.pool_size) ** 2

    @property
    def weight_count(self) -> int:
        return self.meta_filter_count * self.in_channels * self.meta_size**2

    @property
    def plain_weight_count(self) -> int:
        return self.out_channels * self.in_channels * self.kernel_size**2

    @property
    def is_double(self) -> bool:
        return self.meta_size > self.kernel_size

    @property
    def notation(self) -> str:
        if self.is_double:
            return f"DC-{self.meta_filter_count}-{self.meta_size}-{self.kernel_size}-{self.pool_size}"
        return f"C-{self.out_channels}-{self.kernel_size}"


def suggest(model: nn.Module, budget: float = 0.5) -> list[LayerChoice]:
    """Choose the layers that reproduce the model's filters best with at most `budget` times their weights.

    Every layer keeps its number of output channels, so the rest of the network stays as it is.
    """
    if not 0 < budget < math.inf:
        raise UserError(f"`budget` must be a weight ratio above 0, such as 0.5; got {budget}.")
    filter_banks = {
        name: get_filters(name, layer)
        for name, layer in find_spatial_layers(model).items()
        if _is_standard_conv(layer)
    }
    if not filter_banks:
        raise UserError(
            "The model has no plain, square, ungrouped convolution larger than 1×1. "
            "Give a trained CNN, such as a run of cnn_cifar."
        )
    total_weight_count = sum(filters.numel() for filters in filter_banks.values())
    max_weight_count = math.floor(round(budget * total_weight_count, 6))
    candidates = [_list_candidates(name, filters) for name, filters in filter_banks.items()]
    min_weight_count = sum(min(candidate.weight_count for candidate in layer) for layer in candidates)
    if min_weight_count > max_weight_count:
        raise UserError(
            f"`budget` is {budget:g}, but even with the largest meta filters these layers keep "
            f"{min_weight_count:,} of their {total_weight_count:,} weights. "
            f"Give at least {math.ceil(min_weight_count / total_weight_count * 1000) / 1000}."
        )
    fitted_candidates = [
        [_fit_candidate(candidate, filter_banks[candidate.name]) for candidate in layer]
        for layer in candidates
    ]
    choices = _solve_knapsack(fitted_candidates, max_weight_count)
    return _add_maxout_layers(choices, model, max_weight_count) if budget > 1 else choices


def _is_standard_conv(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and not isinstance(layer, MaxoutConv2d)
        and layer.groups == 1
        and layer.weight.shape == (layer.out_channels, layer.in_channels, *[layer.kernel_size[0]] * 2)
    )


def _list_candidates(name: str, filters: Tensor) -> list[LayerChoice]:
    filter_count, channel_count, kernel_size, _ = filters.shape
    grid_sizes = [size for size in range(1, MAX_GRID_SIZE + 1) if filter_count % size**2 == 0]
    return [
        LayerChoice(name, filter_count, channel_count, kernel_size, meta_size=kernel_size + size - 1)
        for size in grid_sizes
    ]


def _fit_candidate(candidate: LayerChoice, filters: Tensor) -> LayerChoice:
    if not candidate.is_double:
        return candidate
    grids = assign_filters_to_grids(filters, candidate.meta_size - candidate.kernel_size + 1)
    return replace(candidate, fit_error=compute_fit_error(filters, grids))


def _solve_knapsack(candidates_by_layer: list[list[LayerChoice]], max_weight_count: int) -> list[LayerChoice]:
    """Solve the multiple-choice knapsack exactly, by keeping the Pareto front of (weights, cost)."""
    pareto_front: list[tuple[int, float, list[LayerChoice]]] = [(0, 0.0, [])]
    for candidates in candidates_by_layer:
        extended_solutions = [
            (weight_count + candidate.weight_count, cost + _compute_cost(candidate), [*solution, candidate])
            for weight_count, cost, solution in pareto_front
            for candidate in candidates
            if weight_count + candidate.weight_count <= max_weight_count
        ]
        pareto_front = []
        for solution in sorted(extended_solutions, key=lambda solution: solution[:2]):
            if not pareto_front or solution[1] < pareto_front[-1][1]:
                pareto_front.append(solution)
    return pareto_front[-1][2]


def _compute_cost(candidate: LayerChoice) -> float:
    return candidate.fit_error + WEIGHT_PENALTY * candidate.weight_count / candidate.plain_weight_count


def _add_maxout_layers(
    choices: list[LayerChoice], model: nn.Module, max_weight_count: int
) -> list[LayerChoice]:
    """Spend the remaining budget on max-pooled layers, in order of their correlation above chance."""
    choice_by_name = {choice.name: choice for choice in choices}
    remaining_budget = max_weight_count - sum(choice.weight_count for choice in choices)
    for layer in sorted(correlate(model), key=lambda layer: layer.gaussian - layer.score):
        if (current := choice_by_name.get(layer.name)) and not current.is_double:
            maxout = replace(current, meta_size=current.kernel_size + 1, pool_size=2)
            if (added_count := maxout.weight_count - current.weight_count) <= remaining_budget:
                choice_by_name[layer.name], remaining_budget = maxout, remaining_budget - added_count
    return list(choice_by_name.values())
