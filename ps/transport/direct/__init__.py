"""The direct protocol, which carries gRPC's messages over bare TCP or shared memory."""
