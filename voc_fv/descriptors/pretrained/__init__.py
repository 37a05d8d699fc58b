"""Runs Hugging Face image models as functions from pixels to a grid of cells. Only this package imports PyTorch.

checkpoint   locates or downloads a model's files, and computes their digest
families     loads a model, with an adapter for each architecture family
runtime      selects the device, the precision, the thread count and the optimized kernels
attention    an optimized bfloat16 attention kernel
backbone     the forward pass, which returns the grid of cells and the pooled output
"""

from voc_fv.descriptors.pretrained.backbone import Backbone, BackboneOutputs, load_backbone
from voc_fv.descriptors.pretrained.checkpoint import Checkpoint
from voc_fv.descriptors.pretrained.families import Scaling
from voc_fv.descriptors.pretrained.runtime import RuntimeConfig, select_runtime_config
