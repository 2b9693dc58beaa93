"""The filters and misclassifications of one run. A section that fails is omitted, with a warning."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dcnn.analysis.correlation import LayerCorrelation, correlate, find_spatial_layers, get_filters
from dcnn.analysis.report.data_urls import encode_filter
from dcnn.analysis.report.misclassifications import ErrorAnalysis, analyze_errors
from dcnn.analysis.run_record import RunRecord
from dcnn.checkpoint import read_checkpoint
from dcnn.errors import UserError
from dcnn.inference.evaluation import ProgressCallback
from dcnn.inference.loading import create_trained_model
from dcnn.inference.model import TrainedModel
from dcnn.inference.options import LabeledData

MAX_FILTER_COUNT = 64


@dataclass
class FirstLayer:
    name: str
    shape: tuple[int, ...]
    is_double: bool
    filter_urls: list[str]


@dataclass
class RunAnalysis:
    """`step` and `weights` say which weights were analyzed. `warnings` explain the missing sections."""

    record: RunRecord
    step: int | None = None
    weights: str | None = None
    first_layer: FirstLayer | None = None
    correlation: list[LayerCorrelation] = field(default_factory=list)
    errors: ErrorAnalysis | None = None
    warnings: list[str] = field(default_factory=list)


def analyze_run(
    record: RunRecord, data: LabeledData, max_images: int, progress: ProgressCallback | None
) -> RunAnalysis:
    """Analyze the run's last checkpoint. With `max_images` of 0, no image is evaluated."""
    analysis = RunAnalysis(record)
    with _skip_section_on_error(analysis, "Misclassifications and filters"):
        if record.error:
            raise UserError(record.error)
        checkpoint = read_checkpoint(record.path)
        model = create_trained_model(str(record.path), checkpoint, path=record.path)
        analysis.step, analysis.weights = checkpoint.step, model.weights
        with _skip_section_on_error(analysis, "Filters"):
            analysis.first_layer = _describe_first_layer(model)
            analysis.correlation = correlate(model.network)
        if max_images:
            with _skip_section_on_error(analysis, "Misclassifications"):
                analysis.errors = analyze_errors(model, data, max_images, progress)
    return analysis


@contextmanager
def _skip_section_on_error(analysis: RunAnalysis, section: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        analysis.warnings.append(f"{section} are omitted. {error}")


def _describe_first_layer(model: TrainedModel) -> FirstLayer:
    if not (layers := find_spatial_layers(model.network)):
        raise UserError("The model has no convolution larger than 1×1.")
    name, layer = next(iter(layers.items()))
    filters = get_filters(name, layer)
    is_double = tuple(getattr(layer, "kernel_size", filters.shape[2:])) != filters.shape[2:]
    urls = [encode_filter(weights) for weights in filters[:MAX_FILTER_COUNT]]
    return FirstLayer(name, tuple(filters.shape), is_double, urls)
