"""The patches: for each, the torch releases that need it, and the functions that it wraps.

These modules are imported with torch, never before. They must not import
`torch.distributed.checkpoint`: that takes seconds, and many programs never need it. Nor may a
wrapper import anything later, because a fork in another thread could catch that import halfway.
"""

# Each patch with its module, its group, and whether it is on by default. Where patches share a
# target, the earlier one wraps the later.
_PATCHES = {
    "legacy_flattening": ("dcp_load", "compatibility", True),
    "saved_structure": ("dcp_load", "compatibility", True),
    "drifted_keys": ("dcp_load", "compatibility", True),
    "optimizer_state": ("optimizers", "compatibility", True),
    "checked_load": ("loading", "safety", True),
    "newer_metadata": ("dcp_load", "compatibility", True),
    "load_write_back": ("dcp_load", "compatibility", True),
    "direct_read": ("dcp_load", "speed", True),
    "direct_write": ("dcp_save", "speed", True),
    "cuda_transfer": ("dcp_save", "speed", False),
    "portable_save": ("portable_save", None, False),
    "atomic_save": ("files", "safety", True),
    "safe_overwrite": ("files", "safety", True),
    "recorded_save": ("dcp_save", "safety", True),
    "async_snapshot": ("dcp_save", "safety", True),
    "pickle_protocol_5": ("pickles", "compatibility", True),
    "large_pickles": ("pickles", "compatibility", True),
    "portable_load": ("loading", "compatibility", True),
    "safe_load": ("pickles", "compatibility", True),
    "moved_modules": ("pickles", "compatibility", True),
    "transformers_trainer": ("trainers", "trainers", True),
    "accelerate_state": ("trainers", "trainers", True),
    "deepspeed_checkpoint": ("trainers", "trainers", True),
    "lightning_checkpoint": ("trainers", "trainers", True),
}

# A patch is the constant of its module that has its name in capitals.
MODULES = {name: f"{__name__}.{module}" for name, (module, _, _) in _PATCHES.items()}
ON_BY_DEFAULT = {name: is_on for name, (_, _, is_on) in _PATCHES.items()}
GROUPS = {
    group: tuple(name for name, row in _PATCHES.items() if row[1] == group)
    for group in ("compatibility", "safety", "speed", "trainers")
}
