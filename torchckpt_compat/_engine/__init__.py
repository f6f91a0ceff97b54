"""Turns patches on and off. It knows no patch by name.

`scopes`, `switch` and `hook` load at start-up, so they import nothing that Python has not
already loaded. The rest waits until torch arrives.
"""

from . import scopes

__all__ = ["scopes"]
