"""Gradient graphs: making them, and rewriting them to use less memory."""
