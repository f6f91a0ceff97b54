"""One module for each patch, holding its record as `PATCH`.

A module is imported when its patch is first wanted, never before torch. It must not import
`torch.distributed.checkpoint` at the top: that takes seconds, and many programs never need it.
"""

# Where patches share a target, the earlier one wraps the later.
ON_BY_DEFAULT = {
    "legacy_flattening": True,
    "saved_structure": True,
    "drifted_keys": True,
    "newer_metadata": True,
    "load_write_back": True,
    "direct_read": False,
    "portable_save": False,
    "atomic_save": False,
    "pickle_protocol_5": True,
    "large_pickles": True,
    "safe_load": True,
}

GROUPS = {
    "compatibility": (
        "legacy_flattening",
        "saved_structure",
        "drifted_keys",
        "newer_metadata",
        "load_write_back",
        "pickle_protocol_5",
        "large_pickles",
        "safe_load",
    ),
    "speed": ("direct_read",),
}
