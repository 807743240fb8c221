"""The MiniLM example, against the model's published ONNX export. It downloads both."""

import asyncio
import runpy

import jax
import numpy as np
import pytest
from support import ROOT, python

import pjrt_async as pa

pytestmark = pytest.mark.slow

onnxruntime = pytest.importorskip("onnxruntime")
hub = pytest.importorskip("huggingface_hub")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = ROOT / "examples" / "embeddings" / "minilm.py"
BUCKETS = (16, 32, 64, 256)
WORDS = "the old harbour town keeps seven boats for winter fishing and one for music".split()  # noqa: SIM905


def text_of(tokens, first=0):
    """Each word is one token, and the tokenizer adds two."""
    return " ".join(WORDS[(first + i) % len(WORDS)] for i in range(tokens - 2))


@pytest.fixture(scope="module")
def minilm():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def embedder(minilm):
    with pa.Runtime(jax.devices("cpu")[:1]) as runtime:
        yield asyncio.run(minilm["Embedder"].load(runtime))


@pytest.fixture(scope="module")
def published(minilm):
    """From a text to its embedding and number of tokens, with no padding and no batch."""
    session = onnxruntime.InferenceSession(
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        providers=["CPUExecutionProvider"],
    )
    tokenizer = minilm["load_tokenizer"]()

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        mean = session.run(["last_hidden_state"], feed)[0][0].mean(0)
        return mean / np.linalg.norm(mean), ids.size

    return embed


def agree(embedder, published, texts):
    """Embed the texts together and compare each. Returns the number of launches."""

    async def together():
        return await asyncio.gather(*map(embedder.embed, texts))

    before = embedder.model.statistics().launches
    for text, vector in zip(texts, asyncio.run(together()), strict=True):
        np.testing.assert_allclose(vector, published(text)[0], rtol=0, atol=1e-4)
    return embedder.model.statistics().launches - before


@pytest.mark.parametrize("tokens", [2, 16, 17, 32, 33, 64, 65, 256, 300])
def test_a_text_alone_at_each_edge_of_each_bucket(embedder, published, tokens):
    text = text_of(tokens)
    assert published(text)[1] == min(tokens, 256)
    assert agree(embedder, published, [text]) == 1


@pytest.mark.parametrize("rows", [3, 13, 32])
@pytest.mark.parametrize("bucket", BUCKETS)
def test_a_batch_of_each_size_in_each_bucket(minilm, embedder, published, bucket, rows):
    assert minilm["BATCHING"].pad_to == {"tokens": BUCKETS}
    texts = [text_of(bucket - i % 8, first=i) for i in range(rows)]
    assert agree(embedder, published, texts) < rows


def test_texts_of_all_lengths_and_scripts_at_once(embedder, published):
    texts = ["", "Ça coûte 12 €?", "東京の天気 🙂", *(text_of(n, n) for n in range(3, 80, 4))]
    assert agree(embedder, published, texts) < len(texts)


def test_the_example_finds_the_similar_sentence():
    done = python(EXAMPLE)
    assert done.returncode == 0, done.stderr
    itself, similar, unrelated = (float(line.split()[0]) for line in done.stdout.splitlines()[1:])
    assert itself == 1
    assert similar > 0.5 > 0.2 > unrelated
