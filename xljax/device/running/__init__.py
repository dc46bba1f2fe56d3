"""The parts of an Engine: its state on the device, and the arrays that enter and leave a run."""
