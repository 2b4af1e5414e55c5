"""Operations on cached rows that all heads share: MLA, its sparse indexer, and KV compression.

`kernel.py` writes and compresses rows. `attention.py` and `indexer.py` read them, with the shared
code in `context.py`. `scores.py` is the indexer's inner loop. No workspace grows with the context.
"""
