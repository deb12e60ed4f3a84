"""The process behind `aionn serve`. Importing its modules needs the `serve` extra."""
