"""From a user's Python to ops: contexts, the checks of every op, and graphs from functions."""
