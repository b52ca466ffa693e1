"""For chunks and ranks: what each term of a loss was divided by, and whether that was a count."""
