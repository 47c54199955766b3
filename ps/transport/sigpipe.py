"""Keeps SIGPIPE from the writes that cannot pass `MSG_NOSIGNAL`: those of `splice` and OpenSSL.

Python ignores SIGPIPE, but command-line programs often restore the default, which ends the process.
"""

import signal
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_SIGPIPE = {signal.SIGPIPE}


def without_sigpipe(call: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Run `call` so that a write to a broken connection only raises `BrokenPipeError`."""
    if signal.getsignal(signal.SIGPIPE) is signal.SIG_IGN:
        return call(*arguments)
    was_blocked = signal.SIGPIPE in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGPIPE)
        return call(*arguments)
    finally:
        if not was_blocked:
            if signal.SIGPIPE in signal.sigpending():
                signal.sigwait(_SIGPIPE)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGPIPE)
