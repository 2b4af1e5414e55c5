"""Makes `tests` a package, so that one which some wheel has installed cannot hide it."""
