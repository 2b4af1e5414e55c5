"""What Baton's processes agree on: messages, settings, prefix hashes and discovery."""
