"""The search of `baton bench --find-goodput`.

Goodput is DistServe's: the highest arrival rate at which 90% of the requests meet both latency
targets. `search.py` chooses the rates, `trial.py` runs one, `idle.py` measures a server that has
no other work, and `report.py` shows the results.
"""
