"""Synchronous rounds and bounded staleness."""
