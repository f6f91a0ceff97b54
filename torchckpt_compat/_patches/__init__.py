"""One module for each patch, which describes it as `PATCH`.

A module is imported when its patch is first wanted, never before torch. It must not import
`torch.distributed.checkpoint` at the top: that takes seconds, and many programs never need it.
"""

# Each patch with its group and whether it is on by default. Where patches share a target, the
# earlier one wraps the later.
_PATCHES = {
    "legacy_flattening": ("compatibility", True),
    "saved_structure": ("compatibility", True),
    "drifted_keys": ("compatibility", True),
    "optimizer_state": ("compatibility", True),
    "checked_load": ("safety", True),
    "newer_metadata": ("compatibility", True),
    "load_write_back": ("compatibility", True),
    "direct_read": ("speed", True),
    "direct_write": ("speed", True),
    "cuda_transfer": ("speed", False),
    "portable_save": (None, False),
    "atomic_save": (None, False),
    "safe_overwrite": ("safety", True),
    "recorded_save": ("safety", True),
    "async_snapshot": ("safety", True),
    "pickle_protocol_5": ("compatibility", True),
    "large_pickles": ("compatibility", True),
    "safe_load": ("compatibility", True),
    "moved_modules": ("compatibility", True),
}

ON_BY_DEFAULT = {name: is_on for name, (_, is_on) in _PATCHES.items()}
GROUPS = {
    group: tuple(name for name, (own, _) in _PATCHES.items() if own == group)
    for group in ("compatibility", "safety", "speed")
}
