"""Template + manifest -> what to read, and where it goes.

`match` compares the two and returns a `LoadPlan`, with `rebuild` and `subtree_restore` for the
values that are restored whole. `ranks` settles what needs every rank's plan. `apply` is the only
code that writes to a template.
"""
