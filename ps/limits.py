"""The stated limits. Each is checked before any memory is set aside for the request."""

MESSAGE_BYTES = 8 << 30  # This bounds the tensors of one request to, or reply from, one shard.
PIECE_BYTES = 8 << 20  # A larger initial value travels in pieces of this size.
ATTACHMENT_BYTES = 2 << 30  # This bounds a worker's own part of a checkpoint.
HEADER_BYTES = 4 << 20  # This bounds everything in a message but its tensors.
# These bound the requests that one process is receiving or serving at a time: the bytes of their
# tensors, and their number.
QUEUED_BYTES = 16 << 30
QUEUED_REQUESTS = 2048
CONNECTIONS = 4096  # This is for each port.
BAG_IDS = 2**30  # This bounds the ids in the bags of one table in one request.
ROW_WIDTH = 65_536  # This bounds the values in one row of a table.
NAME_LENGTH = 255  # A name is measured in bytes of UTF-8.
PARAMETERS = 10_000  # Tables count as parameters.
SHARDS = 1024
REPLICAS = 3
WORKERS = 2048  # This bounds a synchronous or bounded-staleness group.
TABLE_ROWS = 2**31  # This bounds the rows of one table on one shard.
