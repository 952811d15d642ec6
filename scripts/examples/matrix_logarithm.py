"""Training through a matrix logarithm: a small SPD network that tells two kinds of covariance apart."""

import torch

import eigh_autotune

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# 256 recordings of 12 channels. In one class, one hidden source is twice as strong.
labels = torch.arange(256, device=device) % 2
sources = torch.randn(256, 12, 100, device=device)
sources[:, 0] *= 1 + labels[:, None]
signals = torch.randn(12, 12, device=device) @ sources
covariances = signals @ signals.mT / 100

projection = torch.nn.Parameter(torch.linalg.qr(torch.randn(12, 4, device=device)).Q)
classifier = torch.nn.Linear(16, 2, device=device)
optimizer = torch.optim.Adam([projection, *classifier.parameters()], lr=0.03)

losses = []
for _ in range(100):
    features = eigh_autotune.matrix_log(projection.T @ covariances @ projection).flatten(1)
    loss = torch.nn.functional.cross_entropy(classifier(features), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"loss: {losses[0]:.6f} -> {losses[-1]:.6f}")
