"""Moves messages between processes: gRPC, and the direct lane over TCP or shared memory."""
