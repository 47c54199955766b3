"""Gives each of a cluster's tokens its rights."""

from ps.protocol.access import read_only
from ps.protocol.transport import Handler, Handlers
from ps.settings import Settings


def handlers_of(settings: Settings, handler: Handler) -> Handlers:
    readers = {settings.read_token: read_only(handler)} if settings.read_token else {}
    return {settings.token: handler, **readers}
