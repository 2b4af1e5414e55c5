"""A worker of several ranks, each a process. The first of each group schedules for it.

Rank 0 has a channel to the first rank of every other group, and to every other machine. A group's
first rank has one to each of its followers. Whoever loses a channel leaves, so all do.
"""
