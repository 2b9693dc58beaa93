"""Print the table of models in docs/models.md."""

import timm

from benchmarks.timing import format_table
from dcnn.analysis.complexity import measure_complexity
from dcnn.models import list_model_names
from dcnn.models.factory import Architecture

HEADER = ["Model", "Input", "Parameters", "In convolutions", "MMACs, expanded", "MMACs, shared taps"]


def format_model_cells(name: str) -> list[str]:
    model = timm.create_model(name, device="meta")
    input_size = model.pretrained_cfg["input_size"]
    complexity = measure_complexity(Architecture(name), input_size)
    return [
        f"`{name}`",
        "×".join(map(str, input_size)),
        f"{complexity.parameters:,}",
        f"{sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 4):,}",
        f"{complexity.macs / 1e6:,.1f}",
        f"{complexity.shared_macs / 1e6:,.1f}" if complexity.shared_macs != complexity.macs else "",
    ]


def format_model_table() -> str:
    names = sorted(list_model_names(), key=lambda name: timm.model_entrypoint(name).__module__)
    return format_table(HEADER, map(format_model_cells, names))


if __name__ == "__main__":
    print(format_model_table())
