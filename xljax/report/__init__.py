"""Ways to look at a program."""
