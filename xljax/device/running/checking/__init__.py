"""Diagnosing and reporting replicas that should agree and do not."""
