"""All that knows formats 1 and 2. The rest of the package calls it where it meets their files.

Its files may import from any layer. Those that import a framework are imported only when needed.
"""
