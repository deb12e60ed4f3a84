"""These run in the zoo's own environments, which have the exporters and lack aionn."""
