"""The one error that is the operator's to mend."""


class Problem(Exception):
    """Bad usage or input. The message names the cause and the mend, and is shown as it is."""
