"""Compute devices (CPU and CUDA), thread pools, and the numerical kernels for each device."""

from voc_fv.backend.device import Array, Device, create_cpu_device
from voc_fv.backend.selection import select_device
