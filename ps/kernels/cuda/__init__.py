"""The GPU backend, on CuPy: rows and state stay on the card."""
