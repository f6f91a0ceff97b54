"""What `torchckpt_compat.pth` runs when `TORCHCKPT_COMPAT` is set."""

import sys

from ._engine import scopes, switch


def run() -> None:
    """Keeps the patches if the switch asks for start-up activation, and backs out otherwise.

    The package had to be imported to read the switch and report a misspelt word. Forgetting
    that import lets the program's own `import torchckpt_compat` install the patches.
    """
    if not switch.read().at_startup:
        scopes.uninstall()
        sys.modules.pop("torchckpt_compat", None)  # A virtual environment runs this twice.
