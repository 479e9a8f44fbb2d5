"""The errors that users are meant to see."""


class TensorcseError(Exception):
    """Base of every error whose one-line message is written for the user."""


class InputError(TensorcseError, ValueError):
    """A model, file or option cannot be used."""


class BudgetError(TensorcseError):
    """No plan meets the memory budget."""


class CheckError(TensorcseError):
    """The optimized model did not give the original's results."""
