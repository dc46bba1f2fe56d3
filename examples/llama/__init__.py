"""A plain Equinox Llama, and commands that train and size it under parallel plans."""
