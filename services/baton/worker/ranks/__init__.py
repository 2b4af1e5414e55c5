"""A worker of several TP ranks: rank 0 schedules, and each other rank is a child process."""
