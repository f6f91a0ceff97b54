"""Every private name of torch that the package uses and does not patch.

`tests/torch_contract/` checks each of them, and runs on every release.
"""
