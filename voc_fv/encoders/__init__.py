"""Encoders aggregate the descriptors of an image into one vector. `AnyEncoder` is the registry of encoder types.

Array shapes use T for the number of descriptors, D for their dimension, K for the number of components (visual words),
and L for the dimension of the feature map φ in which a vocabulary's scores are linear.
"""

from typing import Annotated

from pydantic import Field

from voc_fv.encoders.base import BoundEncoder, Encoder
from voc_fv.encoders.dirichlet import DirichletFisher
from voc_fv.encoders.fisher import Fisher
from voc_fv.encoders.llc import Llc
from voc_fv.encoders.nearest_word import BagOfWords, SuperVector, Vlad
from voc_fv.support.settings import create_default_kind_validator

AnyEncoder = Annotated[
    Fisher | DirichletFisher | Llc | SuperVector | Vlad | BagOfWords,
    Field(discriminator="kind"),
    create_default_kind_validator("fisher"),
]
