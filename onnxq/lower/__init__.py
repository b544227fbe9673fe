"""Passes that keep the float function, and suit a plan and a target."""
