"""The layers, each with its forward and backward pass side by side."""
