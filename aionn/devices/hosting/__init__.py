"""What `isolated:` and `ray:` share: a device in another process, and what travels to it and back."""
