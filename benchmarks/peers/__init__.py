"""The competing systems, each tuned and run in an environment of its own."""
