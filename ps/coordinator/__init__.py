"""The coordinator, in plain objects with no sockets or Ray. `service` is the way in."""
