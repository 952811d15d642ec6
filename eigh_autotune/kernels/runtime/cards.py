"""Cards that can be compiled for without being attached."""

from eigh_autotune.kernels.runtime.schedule import Hardware

# KiB that one program may ask for, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


def hardware(capability: int, processors: int) -> Hardware:
    return Hardware(capability, processors, 1024 * SHARED_MEMORY[capability])


# By the names that their driver gives.
CARDS = {
    "NVIDIA A100-SXM4-80GB": hardware(80, 108),
    "NVIDIA A10": hardware(86, 72),
    "NVIDIA A10G": hardware(86, 80),
    "NVIDIA A40": hardware(86, 84),
    "NVIDIA RTX A6000": hardware(86, 84),
    "NVIDIA GeForce RTX 3090": hardware(86, 82),
    "NVIDIA L4": hardware(89, 58),
    "NVIDIA L40S": hardware(89, 142),
    "NVIDIA GeForce RTX 4090": hardware(89, 128),
    "NVIDIA H100 80GB HBM3": hardware(90, 132),
    "NVIDIA H100 PCIe": hardware(90, 114),
    "NVIDIA H200": hardware(90, 132),
    "NVIDIA B200": hardware(100, 148),
    "NVIDIA GeForce RTX 5090": hardware(120, 170),
}
