"""Short ways for the plain call: arrays of shapes that were checked before, and no buffers.

Beginning an execution would cost such a call more than a small model does. These ways only ever succeed:
a call that fails, is stopped or needs more is handed to the executor, which has all the rules.
"""
