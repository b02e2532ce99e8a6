"""The errors that users are meant to read. Any other exception is a bug."""


class FumoError(Exception):
    """The job cannot start or go on. The command line prints the message and exits with 2."""


class BadInput(FumoError):
    """One sample cannot be processed. A job lists it with this cause and finishes the rest."""


class DamagedStore(FumoError):
    """Committed data is missing or is not what was written."""
