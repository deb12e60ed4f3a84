"""What the protocols over HTTP share: routing, bodies, answers and the OpenAPI description."""
