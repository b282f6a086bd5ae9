"""What PyTorch trials share: frozen weights, and the outputs of `Frozen` modules."""
