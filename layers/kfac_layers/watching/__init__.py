"""What lets the recorder watch a model without changing what it computes, or being misled by it."""
