"""Selects the device for a set of configs."""

import logging
from collections.abc import Iterable

from voc_fv.backend import Device, create_cpu_device, select_device
from voc_fv.config import Config
from voc_fv.descriptors.pretrained import select_runtime_config

log = logging.getLogger(__name__)


def select_device_for_configs(configs: Iterable[Config], choice: str, workers: int | None) -> Device:
    """Return `select_device(choice, workers)`, but the CPU for "auto" if a network of `configs` cannot use the GPU.

    A network takes nearly all of the time. On the CPU it is fastest with one image for each thread, whereas a GPU
    device processes one image at a time.
    """
    device = select_device(choice, workers)
    has_network = any(config.uses_outside_data for config in configs)
    if choice == "auto" and has_network and select_runtime_config(device.name).device != device.name:
        device = create_cpu_device(workers)
        log.info("Device: %s instead (the network needs a CUDA build of PyTorch to use the GPU)", device.description)
    return device
