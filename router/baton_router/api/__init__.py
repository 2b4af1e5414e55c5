"""The front doors. Each translates its own format to and from the one pipeline."""
