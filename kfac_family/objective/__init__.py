"""The loss as a function of the weights: closures, chunks, replays and terms."""
