"""What a read token allows."""

from google.protobuf.message import DecodeError

from ps.arrays import NO_BYTES, Bytes
from ps.errors import AuthError
from ps.protocol.messages import reply_to
from ps.protocol.transport import Allocate, Handler
from ps.protocol.v1.ps_pb2 import Reply, Request, View

# Whatever is not named here is refused, so a new kind of request starts out closed to readers.
_READS = frozenset({"describe", "inspect", "pull", "list_ids", "read_rows", "list_changes"})
_READ_ONLY = Reply(view=View(read_only=True)).SerializeToString()
_REFUSAL = reply_to(
    AuthError("this is a read token, which can only pull, scan, follow and read the status")
).SerializeToString()


def read_only(handler: Handler) -> Handler:
    """Returns a handler that passes on only the requests that change nothing."""

    def handle(header: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        try:
            request = Request.FromString(header)
        except DecodeError:
            return _REFUSAL, NO_BYTES
        kind = request.WhichOneof("body")
        # A Describe that names a client reports lost pushes, which the status would count.
        if kind not in _READS or request.describe.client:
            return _REFUSAL, NO_BYTES
        reply, out = handler(header, payload, allocate)
        return reply + _READ_ONLY if kind == "describe" else reply, out

    return handle
