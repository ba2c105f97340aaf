"""Reads Chrome trace events into columns, a piece at a time. Several producers write these.

`cutting` finds event boundaries, `parsing` turns text into events, `columns` turns those
into arrays, `workers` does so on every core, and `events` joins the results.
"""
