"""Handling of whatever the library under test raises, which includes `SystemExit`."""


def reraise_interrupt(error: BaseException) -> None:
    """Raise `KeyboardInterrupt` if `error` is one or groups one, so that Ctrl-C stops the run."""
    if isinstance(error, KeyboardInterrupt):
        raise error
    if isinstance(error, BaseExceptionGroup) and error.subgroup(KeyboardInterrupt):
        raise KeyboardInterrupt from error


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
