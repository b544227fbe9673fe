"""The plan stage: the bits of each layer's weights and input.

defaults.py makes the first plan. A `Strategy` (judge.py) builds and judges plans until it has one
to keep: fallback.py by default, within_budget.py for a budget, and max_drop.py for --max-drop.
"""
