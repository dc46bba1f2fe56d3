"""Data on the host: converting it, the variables' copies, float8 and seeds."""
