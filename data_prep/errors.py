"""The failures that are reported as a message, without a traceback."""


class InputError(Exception):
    """The user's input is wrong. The message names the file, line or key, and the way out."""


class RunError(Exception):
    """The input was sound, but the work failed for a known cause."""
