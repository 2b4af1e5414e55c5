"""Load tests for any OpenAI-compatible server, and a simulator of Baton's cluster."""
