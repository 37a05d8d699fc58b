"""Image classification with Fisher vectors. docs/python.md documents the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voc_fv.api.dense import dense_colour, dense_hog, dense_network, dense_sift
    from voc_fv.api.estimators import (
        BagOfWordsEncoder,
        DenseHog,
        DirichletEncoder,
        DirichletMixture,
        FisherEncoder,
        GaussianMixture,
        ImageClassifier,
        ImageEncoder,
        LlcEncoder,
        SuperVectorEncoder,
        VladEncoder,
    )
    from voc_fv.api.experiments import run_experiment
    from voc_fv.api.functions import dirichlet_fisher_vector, fisher_vector
    from voc_fv.errors import VocfvError
    from voc_fv.evaluation.metrics import average_precision
    from voc_fv.model.trained_model import load_model

_NAMES_BY_MODULE = {
    "api.estimators": [
        "BagOfWordsEncoder",
        "DenseHog",
        "DirichletEncoder",
        "DirichletMixture",
        "FisherEncoder",
        "GaussianMixture",
        "ImageClassifier",
        "ImageEncoder",
        "LlcEncoder",
        "SuperVectorEncoder",
        "VladEncoder",
    ],
    "api.dense": ["dense_colour", "dense_hog", "dense_network", "dense_sift"],
    "api.experiments": ["run_experiment"],
    "api.functions": ["dirichlet_fisher_vector", "fisher_vector"],
    "errors": ["VocfvError"],
    "evaluation.metrics": ["average_precision"],
    "model.trained_model": ["load_model"],
}
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` on first access, which keeps the command line's startup fast."""
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"voc_fv.{module_name}"), name))
    raise AttributeError(f"module 'voc_fv' has no attribute '{name}'")


def __dir__() -> list[str]:
    """Return the public names, including those not yet imported."""
    return __all__
