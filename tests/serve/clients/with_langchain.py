"""LangChain's OpenAI classes against a server with the tiny models. It runs in the clients' environment."""

import sys

from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

SAID = "Ok: é東🙂!"
settings = {"base_url": f"{sys.argv[1]}/v1", "api_key": "sesame"}

embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **settings)
assert embeddings.embed_documents(["ac", "b"]) == [[98, 1], [98, 1]]
assert embeddings.embed_query("a") == [97, 1]

chat = ChatOpenAI(model="chat", stream_usage=True, **settings)
answer = chat.invoke([("system", "Be brief."), ("human", "Hello")])
assert (answer.content, answer.usage_metadata["output_tokens"]) == (SAID, 14)
assert chat.invoke(["Hello", answer, "Again"], stop=["東"]).content == "Ok: é"
assert "".join(chunk.content for chunk in chat.stream("Hello")) == SAID

completions = OpenAI(model="chat", **settings)
assert completions.batch(["Ok", "é"]) == [SAID[2:], SAID[5:]]
assert "".join(completions.stream("Ok")) == SAID[2:]
