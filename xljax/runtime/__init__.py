"""Running programs: sessions, and the host's side of streams and variables."""
