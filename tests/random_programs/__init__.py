"""Random programs as plain data, a builder for xljax, and evaluators that know nothing of it."""
