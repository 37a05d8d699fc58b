"""Loads a checkpoint, with an adapter for each architecture family. To add a family, subclass `ModelAdapter`."""

import copy
import inspect
import json
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from voc_fv.descriptors.pretrained.checkpoint import PROCESSOR_FILE, Checkpoint, is_timm_model
from voc_fv.descriptors.pretrained.runtime import RuntimeConfig, prepare_for_inference
from voc_fv.errors import create_missing_extra_error

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from transformers import BaseImageProcessor, PretrainedConfig
    from transformers.utils import ModelOutput

Scaling = Literal["processor", "mean-std"]
# Maps (H, W, 3) pixels in [0, 255] to the model's (1, 3, H, W) input, without resizing or cropping.
Preprocessor = Callable[[np.ndarray], "Tensor"]

FEATURES_REMEDY = "Use descriptor.output: features. If encoder.kind is dirichlet, also set it to fisher."


def load_adapter(
    checkpoint: Checkpoint, use_classifier_head: bool, scaling: Scaling, runtime_config: RuntimeConfig
) -> "ModelAdapter":
    """Load `checkpoint` with the adapter class of its model type. See `ModelAdapter` for the parameters."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if is_timm_model(checkpoint.directory) and not find_spec("timm"):
        raise create_missing_extra_error(f"The timm model '{checkpoint.model}'", "timm")
    config = transformers.AutoConfig.from_pretrained(checkpoint.directory, trust_remote_code=False)
    config = getattr(config, "vision_config", config)  # models such as CLIP also contain a text encoder
    if getattr(config, "mask_ratio", 0):
        raise checkpoint.create_error(
            f"masks and shuffles its patches (mask_ratio={config.mask_ratio}), so its outputs do not form a grid."
        )
    adapter_class = {"swin": SwinAdapter, "timm_wrapper": TimmAdapter}.get(config.model_type, ModelAdapter)
    return adapter_class(checkpoint, config, use_classifier_head, scaling, runtime_config)


class ModelAdapter:
    """A uniform interface to a transformers model that accepts images of any size.

    The weights of `checkpoint` are loaded into the architecture of `config`, and prepared for `runtime_config`. With
    `use_classifier_head`, the model outputs logits for each cell. `scaling` selects the input normalization: the
    model's own image processor, or only its mean and standard deviation.
    """

    probe_size = 224  # the side of a square input that the model accepts, in pixels
    min_cells_per_side = 1
    requires_square_input = False

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: "PretrainedConfig",
        use_classifier_head: bool,
        scaling: Scaling,
        runtime_config: RuntimeConfig,
    ) -> None:
        import transformers

        model_class = transformers.AutoModelForImageClassification if use_classifier_head else transformers.AutoModel
        network, loading_info = model_class.from_pretrained(
            checkpoint.directory, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        missing_keys = sorted(loading_info["missing_keys"])
        if missing_required_keys := [key for key in missing_keys if not key.startswith("pooler.")]:
            advice = f" {FEATURES_REMEDY}" if use_classifier_head else ""
            raise checkpoint.create_error(f"has no weights for {missing_required_keys[0]}.{advice}")
        if use_classifier_head:
            if hasattr(config, "num_attention_heads") or not hasattr(network.base_model, "encoder"):
                raise checkpoint.create_error(
                    "does not have the architecture of a ResNet or a ConvNeXt, so it classifies whole images only. "
                    f"{FEATURES_REMEDY}"
                )
            network.base_model.encoder.register_forward_hook(self._move_cells_to_batch_axis)
        self.network = prepare_for_inference(network, runtime_config)
        self.has_pooler = not missing_keys
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        self.forward_options = {"interpolate_pos_encoding": True} if can_interpolate else {}
        if scaling == "processor":
            self.preprocess = self._create_preprocessor(checkpoint)
        else:
            self.preprocess = _create_mean_std_preprocessor(checkpoint)

    def forward(self, batch: "Tensor") -> "ModelOutput":
        """Run the network on a (1, 3, H, W) `batch`."""
        return self.network(pixel_values=batch, **self.forward_options)

    def flatten_tokens(self, hidden_state: "Tensor") -> "Tensor":
        """Return `hidden_state` as (tokens, C), from a CNN's (1, C, H, W) or a transformer's (1, tokens, C)."""
        return hidden_state[0].flatten(1).T if hidden_state.ndim == 4 else hidden_state[0]

    def _create_preprocessor(self, checkpoint: Checkpoint) -> Preprocessor:
        """Return the image processor of `checkpoint` as a function, with resizing and cropping disabled."""
        processor = _load_processor(checkpoint)
        options = {"do_resize": False, "do_center_crop": False, "input_data_format": "channels_last"}
        return lambda pixels: processor(pixels, return_tensors="pt", **options)["pixel_values"]

    def _move_cells_to_batch_axis(self, _encoder: "Module", _inputs: tuple, outputs: "ModelOutput") -> None:
        """Reshape the encoder's `outputs` to (cells, C, 1, 1) in a forward hook, so the head classifies each cell."""
        outputs.last_hidden_state = self.flatten_tokens(outputs.last_hidden_state)[..., None, None]


class SwinAdapter(ModelAdapter):
    """The adapter for Swin, whose attention uses square windows and fails on a grid narrower than one window."""

    def __init__(self, checkpoint: Checkpoint, config: "PretrainedConfig", *args: Any) -> None:
        super().__init__(checkpoint, config, *args)
        self.min_cells_per_side = config.window_size
        self.probe_size = int(np.max(config.image_size))

    def forward(self, batch: "Tensor") -> "ModelOutput":
        """Run a temporary copy of the network on a (1, 3, H, W) `batch`."""
        # A layer permanently disables its window shift after an input that is one window wide. Without the copy, an
        # image's features would depend on the previous images.
        return _copy_module_tree(self.network)(pixel_values=batch, **self.forward_options)


class TimmAdapter(ModelAdapter):
    """The adapter for timm models, which are loaded through the timm wrapper of transformers."""

    def __init__(self, checkpoint: Checkpoint, config: "PretrainedConfig", *args: Any) -> None:
        import timm
        import torch

        with torch.device("meta"):  # only the model's class is needed, so no weights are allocated
            parameters = inspect.signature(type(timm.create_model(config.architecture))).parameters
        dynamic_size_args = {"dynamic_img_size": True, "strict_img_size": False}
        supported_args = {name: value for name, value in dynamic_size_args.items() if name in parameters}
        config.model_args = (config.model_args or {}) | supported_args
        super().__init__(checkpoint, config, *args)
        if config.pretrained_cfg.get("fixed_input_size") and not supported_args:
            self.requires_square_input = True
            self.probe_size = config.pretrained_cfg["input_size"][-1]

    def flatten_tokens(self, hidden_state: "Tensor") -> "Tensor":
        """Return `hidden_state` as (tokens, C). Some timm models output (1, H, W, C)."""
        if getattr(self.network.timm_model, "output_fmt", "") == "NHWC":
            return hidden_state[0].flatten(0, 1)
        return super().flatten_tokens(hidden_state)

    def _create_preprocessor(self, checkpoint: Checkpoint) -> Preprocessor:
        """Return the last two steps of the timm processor of `checkpoint`, which has no options to disable the others.

        Its steps are to resize, crop, divide by 255 and normalize.
        """
        normalize = _load_processor(checkpoint).val_transforms.transforms[-1]
        return lambda pixels: normalize(_convert_to_batch(pixels / np.float32(255)))


def _load_processor(checkpoint: Checkpoint) -> "BaseImageProcessor":
    """Load the transformers image processor of `checkpoint`."""
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(checkpoint.directory, trust_remote_code=False)


def _create_mean_std_preprocessor(checkpoint: Checkpoint) -> Preprocessor:
    """Return a function that computes (pixels / 255 − mean) / std, with the processor's values in `checkpoint`."""
    settings = json.loads((checkpoint.directory / PROCESSOR_FILE).read_bytes())
    mean = np.array(settings["image_mean"], np.float32)
    std = np.array(settings["image_std"], np.float32)
    return lambda pixels: _convert_to_batch((pixels / np.float32(255) - mean) / std)


def _convert_to_batch(image: np.ndarray) -> "Tensor":
    """Return an (H, W, 3) `image` as a (1, 3, H, W) tensor."""
    import torch

    return torch.from_numpy(image)[None].permute(0, 3, 1, 2)


def _copy_module_tree(module: "Module") -> "Module":
    """Return a copy of `module` and all its submodules that shares their weights."""
    module_copy = copy.copy(module)
    module_copy._modules = {name: _copy_module_tree(child) for name, child in module.named_children()}
    return module_copy
