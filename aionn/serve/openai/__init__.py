"""OpenAI's routes for embeddings and completions, and the usual one for reranking."""
