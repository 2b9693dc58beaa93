"""Use of a trained model: loading, evaluation, prediction and export."""
