"""Template + saved paths -> what to read, and where it goes.

`template` and `saved` describe the two sides. `match` compares them, with `whole` for values
that are restored whole. `load` ties that to one of torch's planners, and `assembly` writes the
result to the template.
"""
