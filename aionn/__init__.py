"""Run neural networks from async Python."""
