"""What can be wrong with a saved fit."""


class FileError(ValueError):
    """The file is damaged, is no saved fit, or comes from a newer release."""


class MismatchError(ValueError):
    """The model, data or options are not those that made the saved draws."""
