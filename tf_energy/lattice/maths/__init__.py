"""Pure tensor functions that the layers and the fused models share."""
