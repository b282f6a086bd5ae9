"""What the trials on one worker share: frozen weights, and frozen layers' outputs."""
