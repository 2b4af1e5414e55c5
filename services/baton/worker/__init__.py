"""The process that serves one engine to routers and to other workers."""
