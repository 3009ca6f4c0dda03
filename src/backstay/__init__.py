"""Backstay keeps self-hosted LLM inference up.

Its interface is the `backstay` command, its config and its HTTP routes. The only public Python
name is `__version__`; every module below this one may change.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
