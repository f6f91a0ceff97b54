"""The public calls that save and load. They are thin callers of the code that the patches use."""
