"""An analyst's SQL is checked and run in a process of its own, which imports only this of the worker."""
