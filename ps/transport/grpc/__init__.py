"""gRPC, the complete public protocol."""
