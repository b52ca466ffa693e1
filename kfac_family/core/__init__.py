"""Parts and their declared state, vectors, and what ranks exchange."""
