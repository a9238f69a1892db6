"""The library's errors. Arguments that Python can tell are bad raise TypeError or ValueError."""

import builtins


class Error(RuntimeError):
    """A call failed. The text names the operation, the values at fault and any remedy."""

    ranks: tuple[int, ...] = ()
    """The ranks at fault."""


class InvalidError(Error, ValueError):
    """An argument or a setting is bad, here or on a peer."""


class MismatchError(Error):
    """Ranks made different calls."""


class TimeoutError(Error, builtins.TimeoutError):
    """A rank was late."""


class PeerLostError(Error):
    """A rank died, gave up or left too soon."""


class ClosedError(Error):
    """The team is closed, or this process is a forked child."""


class NoMemoryError(Error, MemoryError):
    """The heap cannot grow."""


class OverflowError(Error):
    """More rows arrived than a batch of fixed shape holds."""


class UnavailableError(Error):
    """The machine lacks something."""


class PartialError(Error, RuntimeWarning):
    """A result lacks the tokens and experts of the ranks that are masked. It is a warning where the call returns that result."""
