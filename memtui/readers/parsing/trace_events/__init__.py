"""Reads Chrome trace events into columns, a piece at a time. Several producers write these.

A reader describes what it needs in a `dialect`. `cutting` finds event boundaries, `decoding`
turns text into events, with `parsing` for damaged text, `columns` turns those into arrays,
`workers` does so on every core, and `events` joins the results.
"""
