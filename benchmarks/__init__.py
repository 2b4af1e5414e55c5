"""Measurements of Baton's own parts. `baton bench` measures a whole server from outside."""
