"""Whole screens, one to a module."""
