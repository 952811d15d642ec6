"""Surface normals of a point cloud: the direction in which each point's neighbours spread least."""

import torch

import eigh_autotune

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# On the unit sphere a point is its own normal, which gives the answer to compare with.
points = torch.nn.functional.normalize(torch.randn(4000, 3, device=device), dim=1)
neighbours = points[torch.cdist(points, points).topk(16, largest=False).indices]
centred = neighbours - neighbours.mean(dim=1, keepdim=True)

normals = eigh_autotune.eigh(centred.mT @ centred, subset=slice(1)).eigenvectors[:, :, 0]

angles = (normals * points).sum(dim=1).abs().clamp_max(1).acos().rad2deg()
print(f"mean error in degrees: {angles.mean():.3f}")
