"""Names that one version of a library pickles, and another version keeps elsewhere."""

from __future__ import annotations

import pickle
from typing import Any

_DCP = "torch.distributed.checkpoint"
_SHARDED = "torch.distributed._shard.sharded_tensor.metadata"

# Each pickled prefix, with its place in the versions that do not have it.
MOVED = {
    "numpy._core.": "numpy.core.",  # From numpy 2.
    "numpy.rec.recarray": "numpy.recarray",
    "pathlib._local.": "pathlib.",  # Python 3.13 alone.
    f"{_DCP}.metadata.TensorProperties": f"{_SHARDED}.TensorProperties",  # From torch 2.3.
    f"{_DCP}.metadata._MEM_FORMAT_ENCODING": f"{_SHARDED}.MEM_FORMAT_ENCODING",
    f"{_DCP}._fsspec_filesystem._StorageInfo": f"{_DCP}.filesystem._StorageInfo",  # Up to 2.2.
}


class MovedAwareUnpickler(pickle.Unpickler):
    """Looks in the other place only for a name that is not where the pickle says."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            full = f"{module}.{name}"
            old = next(filter(full.startswith, MOVED), None)
            if old is None:
                raise
            try:
                found = super().find_class(*(MOVED[old] + full[len(old) :]).rsplit(".", 1))
            except (ImportError, AttributeError):
                raise error from None
        self.found_elsewhere(module, name)
        return found

    def found_elsewhere(self, module: str, name: str) -> None:
        """Is told of each name that stock unpickling would have failed on."""
