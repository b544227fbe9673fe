"""Keeping what a user's own program feeds to onnxruntime, as data for the other commands.

`startup` and `recorder` are copied out and run inside that program, so they import nothing of
onnxq. `folder` stays on our side: it prepares for them, and reads what they left.
"""
