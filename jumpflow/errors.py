"""The one exception that is the user's to mend."""


class UserError(ValueError):
    """Bad input or configuration. The message names the cause and the mend; commands print it without a traceback."""


def brief(error: BaseException) -> str:
    """The first line of a library's message, to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]
