"""Kimi K2.5 and its successors: multimodal models whose text model is Kimi K2."""

TEXT_MODEL_TYPES = ("deepseek_v3", "kimi_k2")
