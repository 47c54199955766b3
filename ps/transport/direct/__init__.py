"""The direct lane, which carries the same messages over TCP or shared memory."""
