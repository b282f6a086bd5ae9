"""The parts of a PyTorch trial's state, each of which can be given and taken."""
