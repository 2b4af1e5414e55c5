"""Baton's workers, launcher and command line."""
