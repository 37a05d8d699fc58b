"""The scikit-learn transformer classes that encode sets of descriptors."""

from voc_fv import BagOfWordsEncoder, DirichletEncoder, FisherEncoder, LlcEncoder, SuperVectorEncoder, VladEncoder

ENCODER_CLASSES = [FisherEncoder, DirichletEncoder, VladEncoder, SuperVectorEncoder, BagOfWordsEncoder, LlcEncoder]
