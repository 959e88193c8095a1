"""Errors, frames and grids, atomic writes, the HDF5 store, tables and class names."""
