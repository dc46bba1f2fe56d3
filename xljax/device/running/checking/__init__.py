"""What the host finds out, and says, about replicas that should agree and do not."""
