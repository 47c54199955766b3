"""Fixtures that start servers and open links, and close them afterwards."""

import contextlib

import pytest

from ps.transport.network import Network
from ps.transport.server import Server
from tests.transport.echo import KINDS, TOKEN, WAKE, echo


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def serve():
    WAKE.clear()
    with contextlib.ExitStack() as servers:
        servers.callback(WAKE.set)

        def start(handler=echo, token=TOKEN, **options):
            options = {"host": "127.0.0.1", "direct": True} | options
            return servers.enter_context(contextlib.closing(Server({token: handler}, **options)))

        yield start


@pytest.fixture
def connect():
    with contextlib.ExitStack() as links:

        def start(endpoint, kind="auto", *, token=TOKEN, tls=None, timeout=20.0):
            link = Network(token, transport=kind, tls=tls).connect(endpoint, timeout)
            return links.enter_context(contextlib.closing(link))

        yield start
