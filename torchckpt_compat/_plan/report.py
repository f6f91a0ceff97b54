"""A plan as `check_resume` shows it."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._text import listing


@dataclass(frozen=True)
class ResumeReport:
    """What a load would do. Each list holds flat keys, such as `model.head.weight`."""

    missing: list[str] = field(default_factory=list)  # In the template, and not in the checkpoint.
    unread: list[str] = field(default_factory=list)  # In the checkpoint, and not in the template.
    mismatched: list[str] = field(default_factory=list)  # Saved with another shape.
    narrowed: list[str] = field(default_factory=list)  # Saved with a wider dtype.
    refusal: str | None = None  # Any other reason why the load would fail.

    @property
    def ok(self) -> bool:
        """Whether the load would succeed, unless the tensors' bytes are damaged."""
        return not (self.missing or self.mismatched or self.refusal)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = ["The checkpoint would load." if self.ok else "The checkpoint would not load."]
        for name in ("missing", "mismatched", "unread", "narrowed"):
            keys = getattr(self, name)
            lines.append(f"{name:<11}{len(keys):>7,}  {listing(keys, 3)}".rstrip())
        return "\n".join([*lines, *filter(None, [self.refusal])])
