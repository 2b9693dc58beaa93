"""The record of a run's samples, and its comparison with the data that is on disk today."""

from dcnn.data.manifest.matching import match_samples
from dcnn.data.manifest.record import Manifest
from dcnn.data.manifest.restore import DataChangedError
from dcnn.data.manifest.sample_match import DataChanges, SampleMatch

__all__ = ["DataChangedError", "DataChanges", "Manifest", "SampleMatch", "match_samples"]
