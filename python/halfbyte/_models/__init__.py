"""Finding a model folder, and turning its config and tensors into a decoder."""
