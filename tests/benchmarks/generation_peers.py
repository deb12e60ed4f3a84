"""onnxruntime-genai and llama.cpp, each run by the Python of its own environment. Prints tokens a second.

Arguments: the peer, a folder, and a JSON list of streams, each [seconds until it arrives, prompt, tokens].
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))


def genai(folder, streams):
    import onnxruntime_genai as og

    def follow(arrives, prompt, count):
        time.sleep(max(0, began + arrives - time.perf_counter()))
        params = og.GeneratorParams(model)
        params.set_search_options(max_length=len(prompt) + count, min_length=len(prompt) + count)
        generator = og.Generator(model, params)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()

    times = []
    # All cores on one stream at a time, or a core for each of several.
    for threads, workers in dict.fromkeys([(CORES, 1), (1, CORES)] if len(streams) > 1 else [(CORES, 1)]):
        config = og.Config(str(folder))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        model, began = og.Model(config), 0
        follow(0, streams[0][1], 4)
        began = time.perf_counter()
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(follow, *zip(*streams, strict=True)))
        times.append(time.perf_counter() - began)
    return min(times)


def write_gguf(folder, path):
    """The same weights at Q8_0. The tokenizer is left out, since the prompts are ids."""
    import gguf
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    layers, heads, kv_heads = (
        config[f"num_{key}"] for key in ("hidden_layers", "attention_heads", "key_value_heads")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names, q8 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), gguf.GGMLQuantizationType.Q8_0
    for name, weights in load_file(folder / "model.safetensors").items():
        weights, target = weights.astype(np.float32), names.get_name(name, try_suffixes=[".weight"])
        if count := heads if "q_proj" in name else kv_heads if "k_proj" in name else 0:
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 1:
            writer.add_tensor(target, weights)
        else:
            writer.add_tensor(target, gguf.quants.quantize(weights, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama(folder, streams):
    """Continuous batching, as its server does: a batch has the next token or the prompt of each stream."""
    import tempfile

    import llama_cpp as lc

    lc.llama_backend_init()
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, path := f"{scratch}/model.gguf")
        model = lc.llama_model_load_from_file(path.encode(), lc.llama_model_default_params())
    vocabulary, batch = (
        lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model)),
        lc.llama_batch_init(2048, 0, 1),
    )

    def run(context):
        pending = [list(prompt) for _, prompt, _ in streams]
        seen, left, began = [0] * len(streams), [count for *_, count in streams], time.perf_counter()
        lc.llama_memory_clear(lc.llama_get_memory(context), True)
        while any(left):
            batch.n_tokens, lasts = 0, {}
            for at, (arrives, *_) in enumerate(streams):
                for token in pending[at] if left[at] and arrives <= time.perf_counter() - began else ():
                    lasts[at] = place = batch.n_tokens
                    batch.token[place], batch.pos[place], batch.logits[place] = token, seen[at], False
                    batch.n_seq_id[place], batch.seq_id[place][0] = 1, at
                    batch.n_tokens, seen[at] = place + 1, seen[at] + 1
            for place in lasts.values():
                batch.logits[place] = True
            if lasts and lc.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            for at, place in lasts.items():
                logits = np.ctypeslib.as_array(lc.llama_get_logits_ith(context, place), [vocabulary])
                pending[at], left[at] = [int(logits.argmax())], left[at] - 1
        return time.perf_counter() - began

    times = []
    for flash in (0, 1):
        params = lc.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.flash_attn_type = 256 * len(streams), len(streams), flash
        params.n_threads = params.n_threads_batch = CORES
        context = lc.llama_init_from_model(model, params)
        times += [run(context) for _ in range(1 if len(streams) > 1 else 2)]
    return min(times)


if __name__ == "__main__":
    peer, folder, streams = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    print(sum(count for *_, count in streams) / {"genai": genai, "llama": llama}[peer](folder, streams))
