"""Model families and the loading of their checkpoints."""
