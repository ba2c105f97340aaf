"""What to change, and what each change would save. docs/advice.md has the rules and their errors.

Each rule gives blocks new sizes or lifetimes, and the whole curve is rebuilt from those.
"""
