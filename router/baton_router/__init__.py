"""The front door: text in, a choice of workers, text out."""
