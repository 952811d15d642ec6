"""Shampoo on a small network. One `matrix_power` call refreshes the preconditioners of all layers."""

import torch

import eigh_autotune

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def network() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(16, 48, bias=False), torch.nn.Tanh(), torch.nn.Linear(48, 16, bias=False)
    ).to(device)


model = network()
inputs = torch.randn(512, 16, device=device)
targets = network()(inputs).detach()
weights = list(model.parameters())
# Two Kronecker factors per weight, the sums of G G' and of G' G.
factors = [1e-6 * torch.eye(size, device=device) for weight in weights for size in weight.shape]

losses = []
for step in range(100):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    gradients = torch.autograd.grad(loss, weights)
    losses.append(loss.item())
    with torch.no_grad():
        for gradient, left, right in zip(gradients, factors[::2], factors[1::2], strict=True):
            left += gradient @ gradient.T
            right += gradient.T @ gradient
        if step < 10 or step % 5 == 0:
            roots = eigh_autotune.matrix_power(factors, -0.25, floor=1e-6)
        for weight, gradient, left, right in zip(weights, gradients, roots[::2], roots[1::2], strict=True):
            weight -= 0.1 * left @ gradient @ right

print(f"loss: {losses[0]:.6f} -> {losses[-1]:.6f}")
