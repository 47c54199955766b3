"""How the two ends of a direct connection prove to each other that they hold the token.

    server: MAGIC, VERSION, whether it has room, nonce
    client: MAGIC, VERSION, nonce, proof
    server: proof, or zeros if the client's was wrong

A proof is an HMAC, keyed by the token, of the role, both nonces and the listener's name (its port,
or the name of its unix socket). So the token is never sent, and a proof is of no use anywhere else.
"""

import hmac
import secrets
import struct
from collections.abc import Iterable

from ps.errors import LimitError, WrongTokenError
from ps.transport.buffered_socket import BufferedSocket
from ps.transport.framing import MalformedError
from ps.transport.server_limits import too_many_connections

MAGIC, VERSION = b"SHRDWELL", 1
GREETING = struct.Struct("<8sH?32s")
ANSWER = struct.Struct("<8sH32s32s")
FULL_GREETING = GREETING.pack(MAGIC, VERSION, False, b"")
WRONG_TOKEN = "the token is wrong; pass the cluster's as token= or in SHARDWELL_TOKEN"
_NO_PROOF = bytes(32)


def challenge(
    connection: BufferedSocket, tokens: Iterable[str], listener_name: str
) -> tuple[str, bytes]:
    """Check a client. Return its token, and the proof that the server must send to let it begin."""
    ours = secrets.token_bytes(32)
    connection.write(GREETING.pack(MAGIC, VERSION, True, ours))
    magic, version, theirs, proof = ANSWER.unpack(connection.read(ANSWER.size))
    _check_version(magic, version)
    for token in tokens:
        if hmac.compare_digest(proof, _proof(token, b"client", ours + theirs, listener_name)):
            return token, _proof(token, b"server", ours + theirs, listener_name)
    connection.write(_NO_PROOF)
    raise WrongTokenError(WRONG_TOKEN)


def answer(connection: BufferedSocket, token: str, listener_name: str) -> None:
    """Answer a server's challenge, and check the server's own proof."""
    magic, version, has_room, theirs = GREETING.unpack(connection.read(GREETING.size))
    _check_version(magic, version)
    if not has_room:
        raise LimitError(too_many_connections())
    ours = secrets.token_bytes(32)
    connection.write(
        ANSWER.pack(MAGIC, VERSION, ours, _proof(token, b"client", theirs + ours, listener_name))
    )
    proof = connection.read(len(_NO_PROOF))
    if proof == _NO_PROOF:
        raise WrongTokenError(WRONG_TOKEN)
    if not hmac.compare_digest(proof, _proof(token, b"server", theirs + ours, listener_name)):
        raise WrongTokenError("the server could not prove that it holds the cluster's token")


def _check_version(magic: bytes, version: int) -> None:
    if magic != MAGIC:
        raise MalformedError("the peer does not speak Shardwell's direct protocol")
    if version != VERSION:
        raise MalformedError(
            f"the peer speaks version {version} of the direct protocol, not {VERSION};"
            ' use transport="grpc" or the same release on both sides'
        )


def _proof(token: str, role: bytes, nonces: bytes, listener_name: str) -> bytes:
    return hmac.digest(token.encode(), role + nonces + listener_name.encode(), "sha256")
