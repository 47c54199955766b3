"""The coordinator and the shards with their sockets and threads, ready for any process to host."""
