"""The way of a call from `submit` to `finish`."""
