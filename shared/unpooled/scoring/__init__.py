"""Trained models, in the forms in which they are kept and used."""
