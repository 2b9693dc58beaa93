"""The model that a run creates at step 0, without the run."""

from dcnn.inference.initial_weights import open_initial_weights
from dcnn.models.factory import create_initial_model, resolve_architecture
from dcnn.recipe.model import ModelSettings

NARROW_ARGS = {"width": 1 / 16, "aux_logits": True}


def initialize_model(name, args=None, classes="abc", in_chans=3, size=32, load_images=None, **settings):
    """Return the architecture and the step-0 model that a run with these `model` settings would create."""
    settings = ModelSettings(name, args or {}, **settings)
    architecture = resolve_architecture(settings, len(classes), in_chans, size)
    initial_weights = open_initial_weights(settings)
    return architecture, create_initial_model(
        architecture, settings, list(classes), initial_weights, load_images
    )
