"""Specs, messages and their bytes, and the interface of a transport."""
