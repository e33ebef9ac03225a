"""The expected failures. Each message names the place, the cause and the remedy."""


class ShardifyError(Exception):
    """A failure that the user can mend; the command line prints it without a traceback."""


class SettingError(ShardifyError, ValueError):
    """An argument, option or settings file is wrong."""


class StorageError(ShardifyError):
    """A store cannot be reached, read or written. It says nothing about the data in it."""


class MissingFileError(StorageError):
    """The store answered, and has no such file."""


class BusyError(StorageError):
    """Another live process holds the lock."""


class DamagedDataError(ShardifyError):
    """Stored bytes are cut short or fail their checksum."""
