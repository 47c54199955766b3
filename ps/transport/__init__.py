"""Moves messages between processes.

There are two protocols. gRPC is the public one. The direct protocol carries the same messages with
fewer copies, over TCP or shared memory. A *wire* frames one protocol's messages on a socket, and a
*link* is a client's wire with deadlines. `Network` opens links, and `Server` answers them.
"""
