"""Who owns KV memory and what can be reused. Pages are integers here, never tensors."""
