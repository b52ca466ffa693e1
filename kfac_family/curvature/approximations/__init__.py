"""The mathematics of one block."""
