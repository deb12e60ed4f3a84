"""`Chat`, on a decoder that says what the test wants."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from aionn.text import Chat, TextStream
from aionn.text.template import Template
from tests.support import fails, until
from tests.text.support import SPECIAL, TEMPLATE, chat_folder, write_tokenizer

TURN = 258


@pytest.fixture
async def chat(engine, tmp_path):
    return await Chat.load(chat_folder(tmp_path), engine=engine, max_length=2000)


@pytest.mark.parametrize(
    ("options", "pieces", "reason"),
    [
        ({}, ["O", "k", ":", " ", "é", "東", "🙂", "!"], "stop"),
        ({"max_tokens": 8}, ["O", "k", ":", " ", "é"], "max_tokens"),
        ({"stop": "é東"}, ["O", "k", ":", " "], "stop"),
        ({"stop": [" é!", "k: x", "!?"]}, ["O", "k:", " é東", "🙂", "!"], "stop"),
        ({"stop": ["🙂", "東🙂"]}, ["O", "k", ":", " ", "é"], "stop"),
    ],
)
async def test_pieces_are_whole_characters_and_stop_strings_span_tokens(chat, options, pieces, reason):
    stream = chat.stream("Hello", **options)
    assert ([piece async for piece in stream], stream.finish_reason) == (pieces, reason)
    assert await chat.complete([{"role": "user", "content": "Hello"}], **options) == "".join(pieces)
    assert chat.generator.stats().running == 0


async def test_leaving_a_stream_frees_its_slot(engine, tmp_path):
    chat = await Chat.load(chat_folder(tmp_path, "abc", ends=False), engine=engine, max_streams=1)
    async with chat.stream("Hello") as stream:
        assert await anext(stream) == "a"
    assert (stream.finish_reason, [piece async for piece in stream]) == ("cancelled", [])
    endless = asyncio.create_task(chat.complete("Hello"))
    await until(lambda: chat.generator.stats().running)
    endless.cancel()
    assert await chat.complete("Hello", stop="ca") == "ab"


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(
        st.lists(
            st.sampled_from([*SPECIAL, "<", "<|", "turn|>", "/s>", "X", " ", "{{ 1 }}", "\U000f0000"])
        ).map("".join),
        min_size=1,
        max_size=3,
    )
)
def test_no_message_becomes_a_template_or_a_special_token(tmp_path_factory, contents):
    if not (folder := tmp_path_factory.getbasetemp() / "bytes").exists():
        write_tokenizer(folder)
    template = Template(TEMPLATE, Tokenizer.from_file(folder / "tokenizer.json").compile(), {})
    prompt = template.prompt([{"role": "user", "content": content} for content in contents], {})
    assert prompt == [
        *(token for each in contents for token in (TURN, *each.replace("X", "").encode())),
        TURN,
    ]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "not valid"),
        (None, "no chat template"),
    ],
)
async def test_a_template_stays_in_its_sandbox_and_its_refusal_is_passed_on(
    engine, tmp_path, template, reason
):
    with fails("BAD_DATA", match=reason):
        await (await Chat.load(chat_folder(tmp_path, chat_template=template), engine=engine)).complete(
            "Hello"
        )


async def test_text_is_continued_without_a_template(chat):
    assert [piece async for piece in chat.continue_text("Ok: é東")] == ["🙂", "!"]


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([], {}, "must be a list"),
        ([{"role": "end", "content": "a"}], {}, "a role of"),
        ([{"role": "user", "content": None}], {}, "content of message 0"),
        ("\ud800", {}, "cannot be tokenized"),
        ("a" * 3000, {}, "room for 2,000"),
        ("a" * 10**7, {}, "far over"),
        ("a", {"stop": [""]}, "stop must be"),
        ("a", {"max_tokens": 0}, "max_tokens"),
    ],
    ids=range(8),
)
async def test_wrong_messages_are_named(chat, messages, options, reason):
    with fails("BAD_DATA", match=reason):
        await chat.complete(messages, **options)


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ("Hi 東京都", "大阪".encode(), "大阪 a"),
        ("Hi", "é".encode() + b"\xe6", "é\N{REPLACEMENT CHARACTER} a"),
    ],
)
async def test_a_tokenizer_that_falls_back_to_bytes_streams_whole_characters(prompt, answer, text):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {" a": 256}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    tokenizer = Tokenizer.from_str(
        json.dumps({"version": "1.0", "model": model, "decoder": decoder})
    ).compile()

    class Scripted(SimpleNamespace):
        async def __anext__(self):
            if not self.tokens:
                raise StopAsyncIteration
            return self.tokens.pop(0)

    async def make_prompt():
        return list(prompt.encode())

    stream = TextStream(
        tokenizer, make_prompt, lambda _: Scripted(tokens=[*answer, 256], finish_reason="stop"), ()
    )
    assert "".join([piece async for piece in stream]) == text


async def test_a_variable_cannot_become_a_special_token_either(engine, tmp_path):
    chat = await Chat.load(
        chat_folder(tmp_path, chat_template="<|turn|>{{ documents[0].text }}"), engine=engine
    )
    assert await chat.tokenize("a", variables={"documents": [{"text": "</s>"}]}) == [TURN, *b"</s>"]
