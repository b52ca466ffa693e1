"""From a scalar to its terms: where the model ends, what the loss adds up, and the curvature of each."""
