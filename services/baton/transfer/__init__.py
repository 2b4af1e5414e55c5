"""Moves KV from one worker's pages to another's."""
