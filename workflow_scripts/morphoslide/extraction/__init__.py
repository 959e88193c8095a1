"""The pixel pass, the features that it computes, and the caches that store them.

No other package reads or writes a cache's datasets by name.
"""
