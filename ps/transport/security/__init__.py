"""Tokens, the direct protocol's handshake, and the client's side of TLS."""
