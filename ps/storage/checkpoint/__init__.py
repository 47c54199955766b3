"""Users' checkpoints, and the exports that are made from them."""
