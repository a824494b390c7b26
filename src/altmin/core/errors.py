"""The library's error and warnings."""


class InputError(ValueError):
    """Invalid input. The message names the cause and its location."""


class UnreliableWarning(UserWarning):
    """A solver returned an estimate that the data does not confirm."""


class InterruptedWarning(UserWarning):
    """A solver was interrupted, and returned its best iterate so far."""
