"""Models made by the real exporters. `python3 try.py zoo` builds them and prints what batches and pads."""
