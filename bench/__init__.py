"""The benchmarks, which docs/benchmarks.md describes.

A suite is a module or package here that has a function figures(), which yields
frame.Figure objects.  A target that is missed is reported, and is no error.
"""
