"""Where a program keeps data: variables and constants, streams, and remote buffers."""
