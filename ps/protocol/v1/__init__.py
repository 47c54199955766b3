"""Message classes generated from protos/ps/v1 by `make stubs`."""
