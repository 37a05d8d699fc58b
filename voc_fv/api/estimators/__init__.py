"""The scikit-learn estimators, which wrap the same code as the pipeline's stages."""

from voc_fv.api.estimators.dense import DenseHog
from voc_fv.api.estimators.encoder import (
    BagOfWordsEncoder,
    DirichletEncoder,
    FisherEncoder,
    LlcEncoder,
    SuperVectorEncoder,
    VladEncoder,
)
from voc_fv.api.estimators.image_classifier import ImageClassifier
from voc_fv.api.estimators.image_encoder import ImageEncoder
from voc_fv.api.estimators.mixture import DirichletMixture, GaussianMixture
