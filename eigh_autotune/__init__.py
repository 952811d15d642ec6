"""A self-tuning drop-in for `torch.linalg.eigh`."""
