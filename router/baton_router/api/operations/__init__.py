"""The routes for operators: probes, metrics and the status page."""
