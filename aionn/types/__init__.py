"""Result codes, errors, reports and tensor specs."""
