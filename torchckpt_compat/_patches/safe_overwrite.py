"""`torch.save` and `dcp.save` empty the old files first, so a save that dies loses both copies."""

from .._engine.patch import Patch
from ._replacing import save_through_draft
from ._saving import GUARDED_SAVE

PATCH = Patch(
    name="safe_overwrite",
    wraps={"torch:save": save_through_draft},
    wraps_if_present=GUARDED_SAVE,
)
