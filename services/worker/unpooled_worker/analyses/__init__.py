"""A module for each kind of request, named after it, with `compute(request, table, release)`.

That is the same straight-line function at every party. Modules are imported on first need, so that a worker
compiles only the kernels that it is asked to use.
"""
