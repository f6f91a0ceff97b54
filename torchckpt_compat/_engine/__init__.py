"""Turns patches on and off. It knows no patch by name.

`scopes`, `state`, `switch` and `import_hook` load at start-up, so they import nothing that Python
has not already loaded. The rest waits until torch arrives.
"""
