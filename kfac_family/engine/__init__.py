"""What surrounds a step: closures and record() blocks, undoing a failed step, and checkpoints."""
