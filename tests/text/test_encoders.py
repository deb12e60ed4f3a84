"""`Embedder` and `Reranker`, on tiny models."""

import asyncio
import json
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import trio
from tokenizers import Padding, Tokenizer, Truncation

import aionn
from aionn.testing import FakeDevice
from aionn.text import Embedder, Reranker, tokens
from tests.support import fails
from tests.text.support import XENOVA, chat_folder, embedder_folder, reranker_folder, write_json


@pytest.fixture
async def embedder(engine, tmp_path):
    return await Embedder.load(embedder_folder(tmp_path), engine=engine)


@pytest.fixture
def tokenized(monkeypatch):
    """The thread and the length of each text that reaches the tokenizer."""
    calls, encode = [], tokens.encode

    def recording(tokenizer, what, text, **options):
        calls.append((threading.current_thread(), len(text)))
        return encode(tokenizer, what, text, **options)

    monkeypatch.setattr(tokens, "encode", recording)
    return calls


def by_hand(texts):
    return [[np.mean(list(text.encode())), 1] for text in texts]


def many(count):
    random = np.random.default_rng(0)
    return ["".join(random.choice(list("abcxyz "), random.integers(1, 64))) for _ in range(count)]


@pytest.mark.parametrize("column", [list, iter, np.array, pd.Series, pa.array])
async def test_each_text_of_any_list_gets_its_own_row(embedder, column):
    texts = many(300)
    np.testing.assert_allclose(await embedder.embed(column(texts)), by_hand(texts), rtol=1e-6)
    assert (await embedder.embed([])).shape == (0, 2)


async def test_a_large_list_is_tokenized_off_the_loop_and_runs_in_parts(embedder, tokenized, capsys):
    texts, seen, ahead = many(10_000), [], []
    vectors = await embedder.embed(
        texts, progress=lambda *now: (seen.append(now), ahead.append(len(tokenized) - now[0]))
    )
    assert sum(length for thread, length in tokenized if thread is threading.current_thread()) < 2000
    assert max(ahead) < 5000
    np.testing.assert_allclose(vectors, by_hand(texts), rtol=1e-6)
    assert (seen == sorted(seen), seen[-1], len(seen) > 100) == (True, (10_000, 10_000), True)
    await embedder.embed(texts[:9], progress=True)
    assert "100%" in capsys.readouterr().err


async def test_a_query_waits_for_no_more_than_the_parts_in_progress(tmp_path):
    async with aionn.Engine(threads=2) as engine:
        embedder = await Embedder.load(
            embedder_folder(tmp_path), devices=[FakeDevice("cpu2", delay=0.01)], engine=engine
        )
        done = []
        begun = asyncio.Event()
        bulk = asyncio.create_task(
            embedder.embed(many(3000), progress=lambda *now: (done.append(now), begun.set()))
        )
        await begun.wait()
        await embedder.embed("query")
        assert len(done) < 10
        bulk.cancel()
        await asyncio.wait([bulk])
        assert engine.in_flight == 0


async def test_a_model_that_padding_changes_is_not_padded(engine, tmp_path):
    embedder, texts = await Embedder.load(embedder_folder(tmp_path, leaks=True), engine=engine), many(200)
    assert (await embedder.embed(texts))[:, 1].tolist() == list(map(len, texts))


async def test_a_long_text_is_refused_or_cut_at_little_cost(embedder, tokenized):
    huge = "a" * 64 + "z" * 20_000_000
    with fails("BAD_DATA", match="text 1 is over the model's limit of 64 tokens.*truncate=True"):
        await embedder.embed(["fine", huge])
    assert (await embedder.embed([huge], truncate=True)).tolist() == [[97, 1]]
    assert sum(length for _, length in tokenized) < 10_000


async def test_padding_and_truncation_in_the_tokenizers_file_do_not_act(engine, tmp_path):
    tokenizer = Tokenizer.from_file(embedder_folder(tmp_path) / "tokenizer.json")
    tokenizer.padding, tokenizer.truncation = Padding(length=32), Truncation(4)
    tokenizer.save(tmp_path / "tokenizer.json")
    embedder = await Embedder.load(tmp_path, engine=engine)
    np.testing.assert_allclose(await embedder.embed(["aaaazzzz"]), by_hand(["az"]))


async def test_pooling_is_never_guessed(engine, tmp_path):
    bare = embedder_folder(tmp_path / "bare", modules=())
    write_json(bare, "config.json", {"_name_or_path": "./checkpoints/last"})
    with fails("BAD_DATA", match="base=.*pooling="):
        await Embedder.load(bare, engine=engine)
    first = await Embedder.load(bare, pooling="cls", normalize=True, engine=engine)
    np.testing.assert_allclose(await first.embed("az"), np.array([97, 1]) / np.hypot(97, 1), rtol=1e-6)
    assert (await first.embed("az", dimensions=1)).tolist() == [1]
    based = await Embedder.load(bare / "model.onnx", base=embedder_folder(tmp_path / "base"), engine=engine)
    assert (await based.embed("ac")).tolist() == [98, 1]
    with fails("BAD_DATA", match="LSTM"):
        await Embedder.load(embedder_folder(tmp_path / "odd", modules=("Transformer", "LSTM", "Pooling")))


@pytest.mark.parametrize("is_on_card", [False, True])
async def test_the_base_model_is_the_one_that_the_config_or_the_card_names(engine, tmp_path, is_on_card):
    folder, repo = embedder_folder(tmp_path, modules=()), "sentence-transformers/all-MiniLM-L6-v2"
    if is_on_card:
        (folder / "README.md").write_bytes(
            f"\ufeff---\r\nbase_model:\r\n- {repo}\r\n---\r\n# A model".encode()
        )
    else:
        write_json(folder, "config.json", {"_name_or_path": repo})
    embedder = await Embedder.load(folder, engine=engine)
    assert (embedder.max_length, np.linalg.norm(await embedder.embed("a"))) == (256, pytest.approx(1))


async def test_prompts_go_before_the_text(engine, tmp_path):
    settings = {"prompts": {"query": "c", "document": ""}, "default_prompt_name": "query"}
    write_json(embedder_folder(tmp_path), "config_sentence_transformers.json", settings)
    embedder = await Embedder.load(tmp_path, engine=engine)
    options = [{}, {"prompt_name": "document"}, {"prompt": "e"}]
    assert [(await embedder.embed("a", **each))[0] for each in options] == [98, 97, 99]
    with fails("BAD_DATA", match="only .'query', 'document'"):
        await embedder.embed("a", prompt_name="passage")


@pytest.mark.parametrize(
    ("texts", "options", "reason"),
    [
        (["a", None], {}, "text 1 must be a str"),
        (pd.Series(["a", None]), {}, "text 1 must be a str"),
        ([b"a"], {}, "must be a str"),
        (["a\ud800"], {}, "text 0 cannot be tokenized"),
        ([""], {}, "has no token"),
        ({"a", "b"}, {}, "must be a list"),
        (pd.DataFrame({"text": ["a"]}), {}, "one column"),
        (["a"], {"dimensions": 3}, "only 2"),
        (["a"], {"progress": "yes"}, "progress must be"),
    ],
)
async def test_wrong_texts_are_named(embedder, texts, options, reason):
    with fails("BAD_DATA", match=reason):
        await embedder.embed(texts, **options)


async def test_a_timeout_covers_the_whole_list(embedder):
    with pytest.raises(aionn.MissedDeadlineError):
        await embedder.embed(many(5000), timeout=0.001)


async def test_a_source_that_is_not_such_a_model_says_what_to_do(engine, tmp_path, monkeypatch):
    broken = embedder_folder(tmp_path / "broken")
    (broken / "modules.json").write_text(json.dumps([{"name": "0"}]))
    for load, reason in [
        (
            Embedder.load("hf://intfloat/e5-small-v2"),
            "export onnx --model intfloat/e5-small-v2 FOLDER.*base='hf://",
        ),
        (Reranker.load("hf://cross-encoder/ms-marco-MiniLM-L6-v2"), "--task text-classification"),
        (Embedder.load(tmp_path / "absent"), "not a folder"),
        (Embedder.load(broken), "cannot be read"),
        (Embedder.load(XENOVA, max_length=513), "only 512 positions"),
        (
            Embedder.load(reranker_folder(tmp_path / "r"), pooling="mean", engine=engine),
            "a vector for each token",
        ),
        (Embedder.load(chat_folder(tmp_path / "c"), pooling="mean", engine=engine), "use Chat"),
        (Reranker.load(embedder_folder(tmp_path / "e"), engine=engine), "one score"),
    ]:
        with fails("BAD_DATA", match=reason):
            await load
    assert not engine.stats().models
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with fails("BAD_STATE", match=r"aionn\[text\]"):
        await Embedder.load(tmp_path / "e")


async def test_scores_come_in_the_given_order_through_the_models_activation(engine, tmp_path):
    reranker = await Reranker.load(reranker_folder(tmp_path), engine=engine)
    scores = await reranker.rerank("ab", ["x" * 20, "", "xxx"])
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-np.array([0.22, 0.02, 0.05]))), rtol=1e-6)
    write_json(tmp_path / "base", "config.json", {"num_labels": 1})
    write_json(tmp_path / "base", "config_sentence_transformers.json", {"activation_fn": "torch.nn.Identity"})
    raw = await Reranker.load(tmp_path, base=tmp_path / "base", engine=engine)
    assert await raw.rerank("ab", ["xxx"]) == pytest.approx([0.05])
    with fails("BAD_DATA", match="text 0 with the query is over"):
        await reranker.rerank("q" * 40, ["x" * 40])
    with fails("BAD_DATA", match="must be a list"):
        await reranker.rerank("q", "one text")


def test_it_runs_on_trio(tmp_path):
    async def main():
        async with await Embedder.load(embedder_folder(tmp_path)) as embedder:
            return await embedder.embed(many(200))

    np.testing.assert_allclose(trio.run(main), by_hand(many(200)), rtol=1e-6)
