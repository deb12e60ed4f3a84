"""What every protocol shares: the models on offer, their files, admission and limits."""
