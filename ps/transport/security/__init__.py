"""Tokens, the direct lane's handshake, and TLS."""
