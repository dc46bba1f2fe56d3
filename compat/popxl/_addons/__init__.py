"""Stand-ins for the C++ ops of popxl-addons and of the models that are written on it."""
