"""Models that carry state from call to call: sessions, and token streams that share each step."""
