"""Traces, for `baton bench --replay` and `baton bench --trace`.

`trace_file.py` reads a file's lines for both. `arrivals.py` and `workload.py` turn a trace into
requests for a live server. The other modules serve `--trace`, whose cache replay is in `baton_sim`.
"""
