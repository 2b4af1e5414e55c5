"""The tuned CPU backend."""
