"""From a source to a `Deployment`."""
