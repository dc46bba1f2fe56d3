"""What makes a program invalid or suspect. Compiling runs each of these checks."""
