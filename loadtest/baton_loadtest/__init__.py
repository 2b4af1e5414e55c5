"""The load-test client behind `baton bench`. It works with any OpenAI-compatible server.

`bench.py` runs a benchmark, and `runner.py` runs each of its workloads through `client.py`. The
results are shown by `report.py` for one server, and by `comparison.py` and `html_report/` for
several. `replay/` makes a workload from a trace, and `goodput/` searches for the highest rate that
meets the latency targets. The fields of the result classes are the JSON output of `baton bench`,
and so are public.
"""
