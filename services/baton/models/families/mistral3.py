"""Mistral Small 3.1 and Ministral 3: multimodal models around one of two text models."""

TEXT_MODEL_TYPES = ("mistral", "ministral3")
