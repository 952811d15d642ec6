"""Directions of arrival by MUSIC: a source's steering vector is orthogonal to the noise's eigenvectors."""

import torch

import eigh_autotune

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
ANTENNAS, SOURCES, FRAMES, SAMPLES = 8, 2, 2000, 64


def steering(degrees: torch.Tensor) -> torch.Tensor:
    """One column for each direction, at a line of antennas half a wavelength apart."""
    delays = torch.arange(ANTENNAS, device=device)[:, None] * degrees.deg2rad().sin().unsqueeze(-2)
    return torch.exp(1j * torch.pi * delays)


def noise(rows: int) -> torch.Tensor:
    return torch.randn(FRAMES, rows, SAMPLES, dtype=torch.complex64, device=device)


# In each frame, one source lies to the left and one to the right.
truth = 40 * torch.rand(FRAMES, SOURCES, device=device) + torch.tensor([-50, 10], device=device)
received = steering(truth) @ noise(SOURCES) + 0.3 * noise(ANTENNAS)

quiet = eigh_autotune.eigh(received @ received.mH, subset=slice(-SOURCES)).eigenvectors

grid = torch.linspace(-60, 60, 1201, device=device)
spectrum = 1 / (quiet.mH @ steering(grid)).abs().square().sum(dim=1)
is_peak = spectrum == torch.nn.functional.max_pool1d(spectrum, 3, stride=1, padding=1)
found = grid[(spectrum * is_peak).topk(SOURCES).indices].sort().values

print(f"mean error in degrees: {(found - truth).abs().mean():.3f}")
