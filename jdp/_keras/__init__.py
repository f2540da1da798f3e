"""A compiled Keras model, as the loss, the optimizer and the callbacks of a private run."""
