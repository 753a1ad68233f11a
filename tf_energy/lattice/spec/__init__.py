"""What a lattice model is, as plain data: features, rules and fitted arrays. No TensorFlow."""
