"""Text in and answers out: embeddings, reranking and chat. Loading one needs the `text` extra."""

from aionn.text.chat import Chat
from aionn.text.embedder import Embedder
from aionn.text.reranker import Reranker
from aionn.text.streams import TextStream
from aionn.text.tokens import Tokens

__all__ = ["Chat", "Embedder", "Reranker", "TextStream", "Tokens"]
