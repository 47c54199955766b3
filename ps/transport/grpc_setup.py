"""What both ends of a gRPC connection are configured with."""

from pathlib import Path

import grpc

from ps import limits
from ps.errors import InvalidError
from ps.tls import Tls
from ps.transport import admission

SERVICE, METHOD = "ps.v1.ParameterServer", "Exchange"
ACCEPTED = ("shardwell-protocol", "1")  # initial metadata: the token was right
FRAME_BYTES = 16 << 20  # the largest that either end accepts

Options = list[tuple[str, int | str]]

_BOTH: Options = [
    ("grpc.max_receive_message_length", FRAME_BYTES),
    # A reply should arrive in full while the client is still reading another shard's.
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def channel_options(tls: Tls | None) -> Options:
    options: Options = [
        *_BOTH,
        ("grpc.enable_http_proxy", 0),  # a proxy would capture even loopback
        ("grpc.use_local_subchannel_pool", 1),  # or a new link inherits an old one's backoff
        ("grpc.enable_retries", 0),  # they keep a copy of everything sent
        ("grpc.service_config_disable_resolution", 1),
    ]
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return options


def server_options() -> Options:
    patience = int(admission.HANDSHAKE_SECONDS * 1000)
    return [
        *_BOTH,
        ("grpc.so_reuseport", 0),  # or two servers share a port silently
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ("grpc.server_handshake_timeout_ms", patience),
        ("grpc.max_connection_idle_ms", patience),  # idle here means without a stream
        # gRPC drops connections beyond this with no word, so the limit on streams comes first.
        ("grpc.max_allowed_incoming_connections", 2 * limits.CONNECTIONS + 16),
    ]


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    key, cert = _read(tls.key), _read(tls.cert)
    if key is None or cert is None:
        raise InvalidError("a cluster with TLS needs Tls(cert=..., key=...)")
    return grpc.ssl_server_credentials([(key, cert)], _read(tls.ca), tls.mutual)


def _read(path: str | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise InvalidError(f"cannot read a TLS file, which every host needs: {error}") from None
