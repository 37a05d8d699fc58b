"""Local descriptors. Each is a settings class with a `extract_blocks` method, and `AnyDescriptor` is their union."""

from typing import Annotated

from pydantic import Field

from voc_fv.descriptors.base import Descriptor, DescriptorExtractor, OutputCache, Patches, allocate_sample_counts
from voc_fv.descriptors.color import Color
from voc_fv.descriptors.hog import Hog
from voc_fv.descriptors.network import Network
from voc_fv.descriptors.precomputed import Precomputed
from voc_fv.descriptors.sift import Sift
from voc_fv.support.settings import create_default_kind_validator

AnyDescriptor = Annotated[
    Hog | Sift | Color | Network | Precomputed, Field(discriminator="kind"), create_default_kind_validator("hog")
]
