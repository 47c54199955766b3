"""Folders and files, local or in an object store."""
