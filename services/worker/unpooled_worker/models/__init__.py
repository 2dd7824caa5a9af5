"""Regression models: their terms, their fits, and what each figure rests on."""
