"""What both protocols' framing shares: the limits on a message, and the error for a bad one."""

from ps import limits
from ps.errors import LimitError, UnavailableError

# This much framing counts towards a header, so that the largest still fits a stock gRPC client.
_FRAMING_BYTES = 32


class MalformedError(UnavailableError):
    """The peer broke the protocol, so the connection is of no more use."""


def check_sizes(header: int, payload: int) -> None:
    """Raise `LimitError` if a header or a payload of so many bytes is too large."""
    if payload > limits.MESSAGE_BYTES:
        raise LimitError(
            f"a message with {payload:,} bytes of tensors exceeds the limit of"
            f" {limits.MESSAGE_BYTES:,} per shard; split the call or use more shards"
        )
    if header + _FRAMING_BYTES > limits.HEADER_BYTES:
        raise LimitError(
            f"a message with {header + _FRAMING_BYTES:,} bytes besides its tensors exceeds the"
            f" limit of {limits.HEADER_BYTES:,}; name fewer parameters in one call"
        )
