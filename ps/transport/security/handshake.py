"""How the two ends of a direct lane prove to each other that they hold the token.

    server: MAGIC, VERSION, WELCOME or FULL, nonce
    client: MAGIC, VERSION, nonce, proof
    server: proof, or zeros if the client's was wrong

A proof is an HMAC, keyed by the token, of the role, both nonces and the *door* (the lane's port or
socket name). So the token never crosses the lane, and a proof is of no use anywhere else.
"""

import hmac
import secrets
import struct

from ps.errors import LimitError, WrongTokenError
from ps.transport.admission import MalformedError, crowded
from ps.transport.pipe import Pipe

MAGIC, VERSION = b"SHRDWELL", 1
GREETING = struct.Struct("<8sH?32s")
ANSWER = struct.Struct("<8sH32s32s")
FULL_GREETING = GREETING.pack(MAGIC, VERSION, False, b"")
WRONG_TOKEN = "the token is wrong; pass the cluster's as token= or in SHARDWELL_TOKEN"
_NO_PROOF = bytes(32)


def challenge(pipe: Pipe, token: str, door: str) -> bytes:
    """The server's side. Returns the proof that it must send to let the client begin."""
    ours = secrets.token_bytes(32)
    pipe.write(GREETING.pack(MAGIC, VERSION, True, ours))
    magic, version, theirs, proof = ANSWER.unpack(pipe.read(ANSWER.size))
    _check_version(magic, version)
    if not hmac.compare_digest(proof, _proof(token, b"client", ours + theirs, door)):
        pipe.write(_NO_PROOF)
        raise WrongTokenError(WRONG_TOKEN)
    return _proof(token, b"server", ours + theirs, door)


def answer(pipe: Pipe, token: str, door: str) -> None:
    """The client's side."""
    magic, version, welcome, theirs = GREETING.unpack(pipe.read(GREETING.size))
    _check_version(magic, version)
    if not welcome:
        raise LimitError(crowded())
    ours = secrets.token_bytes(32)
    pipe.write(ANSWER.pack(MAGIC, VERSION, ours, _proof(token, b"client", theirs + ours, door)))
    proof = pipe.read(len(_NO_PROOF))
    if proof == _NO_PROOF:
        raise WrongTokenError(WRONG_TOKEN)
    if not hmac.compare_digest(proof, _proof(token, b"server", theirs + ours, door)):
        raise WrongTokenError("the server could not prove that it holds the cluster's token")


def _check_version(magic: bytes, version: int) -> None:
    if magic != MAGIC:
        raise MalformedError("the peer does not speak Shardwell's direct lane")
    if version != VERSION:
        raise MalformedError(
            f"the peer speaks version {version} of the direct lane, not {VERSION};"
            ' use transport="grpc" or the same release on both sides'
        )


def _proof(token: str, role: bytes, nonces: bytes, door: str) -> bytes:
    return hmac.digest(token.encode(), role + nonces + door.encode(), "sha256")
