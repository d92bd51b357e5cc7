"""Algorithms on Dask graphs, whose tasks each run on their chunks' own backend."""
