"""Where the models of transformers begin to pack their tokens."""
