"""The stated limits. Each is checked before any memory is set aside for the request."""

MESSAGE_BYTES = 8 << 30  # the tensors of one request to, or reply from, one shard
PIECE_BYTES = 8 << 20  # A larger first value travels in pieces of this size.
HEADER_BYTES = 4 << 20  # everything in a message but its tensors
QUEUED_BYTES = 16 << 30  # the tensors of all requests that one process is receiving or serving
QUEUED_REQUESTS = 2048  # requests that one process is receiving or serving
CONNECTIONS = 4096  # per port
BAG_IDS = 2**30  # in the bags of one table in one request
ROW_WIDTH = 65_536  # of a table
NAME_LENGTH = 255  # in bytes of UTF-8
PARAMETERS = 10_000  # tables included
SHARDS = 1024
WORKERS = 2048  # in a synchronous or bounded-staleness group
TABLE_ROWS = 2**31  # per shard
