"""Faults that other engines have shipped, on whole models. Those that one module could cause are in its own tests."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import edgeinfer
from edgeinfer import InputError, UnsupportedError
from support import tiny, tiny_vision
from support.adapters import Q, write_adapter_case
from support.equivalent_models import EQUIVALENT_MODELS
from support.runs import GREEDY, generate_baseline, make_token_ids
from support.tiny_tokenizers import CHATML, get_byte_ids, make_byte_level_json, write_tokenizer
from support.torch_archives import make_archive

IDS = tiny.make_prompt_ids(7)


def load(directory, **settings):
    return edgeinfer.load(directory, device="cpu", threads=1, **settings)


def child(script, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))


@pytest.mark.parametrize("name", [*tiny.CONFIGS, "qwen", "phi-msft", "chatglm"])
def test_every_architecture_gives_equal_results_for_embeddings_and_ids(name, get_checkpoint_directory, tmp_path):
    config, write = EQUIVALENT_MODELS.get(name) or (tiny.CONFIGS[name], None)
    tensors = tiny.make_tensors(config)
    [table] = [values.astype(np.float32) for key, values in tensors.items() if "embed_tokens" in key]
    rows = table[IDS] * np.float32(tiny.HIDDEN_SIZE**0.5 if "gemma" in name else 1)
    with load(write(tmp_path / name, tensors) if write else get_checkpoint_directory(name), weights="float") as model:
        np.testing.assert_array_equal(model.embed(IDS), rows)
        np.testing.assert_array_equal(model.forward(rows).logits, model.forward(IDS).logits)
        assert model.generate(rows, max_new_tokens=1).stats.prompt_tokens == len(IDS)


def test_a_model_with_an_embedding_table_for_each_layer_is_rejected_by_name(tmp_path):
    config = tiny.GEMMA3 | {"model_type": "gemma3n_text", "hidden_size_per_layer_input": 8}
    with pytest.raises(UnsupportedError, match="'gemma3n_text' is not supported"):
        edgeinfer.run(
            np.ones((3, tiny.HIDDEN_SIZE)), tiny.write_checkpoint(tmp_path, config, tiny.make_tensors(tiny.GEMMA3))
        )


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "qwen3.5"])
def test_one_image_serves_two_questions_and_a_restart(name, tmp_path):
    directory = tiny_vision.write_checkpoint(tmp_path / name, name)
    first, second = (tiny_vision.make_messages(tiny_vision.IMAGES[0], text=text) for text in ("Who?", "Where?"))
    with load(directory) as model, model.session() as session:
        model.generate(first, max_new_tokens=2)
        result = model.generate(second, max_new_tokens=6, **GREEDY)
        assert result.tokens == generate_baseline(directory, second, 6)
        # The questions share their first two letters, and "ere?<|im_end|>\n<|im_start|>assistant" is 16 tokens.
        # A recurrent model resumes from the snapshot that it saved 32 tokens before the end of the first.
        assert result.stats.prompt_tokens - result.stats.cached_tokens == (32 + 2 if name == "qwen3.5" else 16)
        session.forward(second)
        session.save(tmp_path / "saved")
        expected = session.forward(IDS).logits
    with load(directory) as model, model.session(tmp_path / "saved") as session:
        np.testing.assert_array_equal(session.forward(IDS).logits, expected)


@pytest.mark.parametrize("weights", ["float", "int8", "int4"])
def test_a_long_prompt_leaves_nothing_behind_for_a_short_one(weights, tiny_qwen2):
    with load(tiny_qwen2, weights=weights, context=600) as used:
        for length in (513, 1, 239, 3, 5):
            with load(tiny_qwen2, weights=weights, context=600) as fresh:
                prompt = make_token_ids(length, length)
                np.testing.assert_array_equal(used.forward(prompt).logits, fresh.forward(prompt).logits)


@pytest.mark.parametrize(("template", "count"), [("{{ bos_token }}" + CHATML, 1), (CHATML, 0)])
def test_a_chat_has_the_bos_that_its_template_writes_whatever_the_configs_say(template, count, tmp_path):
    """The tokenizer adds <s>, whose id is 0, to plain text. Llama 3 and Gemma write it in the template too."""
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"bos_token_id": 5}, tokenizer=False)
    write_tokenizer(directory, make_byte_level_json(), chat_template=template, add_bos_token=True)
    (directory / "generation_config.json").write_text('{"bos_token_id": 6}')
    turn = [2, *get_byte_ids(b"user\nHi"), 3, *get_byte_ids(b"\n"), 2, *get_byte_ids(b"assistant\n")]
    with load(directory, weights="float") as model:
        assert model.tokenize("Hi") == [0] * count + turn
        assert model.tokenize("Hi", chat=False) == [0, *get_byte_ids(b"Hi")]


def test_without_a_generation_config_the_end_of_a_turn_stops_too(tmp_path):
    with load(tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"eos_token_id": 258})) as model:
        for token in (257, 258):
            assert model.generate("Hi", logit_bias={token: 1000}).tokens == [token]


def test_a_full_context_stops_or_raises_and_the_next_call_works(tiny_llama):
    with load(tiny_llama, context=16) as model:
        result = model.generate(make_token_ids(0, 15), **GREEDY)
        assert (result.tokens, result.finish_reason) == (
            generate_baseline(tiny_llama, make_token_ids(0, 15), 1),
            "length",
        )
        for length in (16, 17):
            with pytest.raises(InputError, match=f"{length} tokens.* 16"):
                model.generate(make_token_ids(0, length))
        assert model.generate(IDS, **GREEDY).tokens == generate_baseline(tiny_llama, IDS, 9)


def test_a_model_is_quantized_in_less_memory_than_its_file_takes(tmp_path, tiny_llama):
    config = tiny.LLAMA | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    tensors = tiny.make_tensors(config)
    tensors |= {name.replace(".0.", f".{i}."): values for name, values in tensors.items() for i in range(48)}
    directory = tiny.write_checkpoint(tmp_path, config | {"num_hidden_layers": 48}, tensors)
    script = """
import sys, edgeinfer
from edgeinfer.common.hardware import get_peak_rss_bytes
peaks = []
for directory in sys.argv[1:]:  # The first load also imports the libraries.
    edgeinfer.load(directory, weights="int4", device="cpu", threads=1).forward([1, 2, 3])
    peaks.append(get_peak_rss_bytes())
print(peaks[1] - peaks[0])
"""
    assert child(script, tiny_llama, directory) < 0.6 * (directory / "model.safetensors").stat().st_size


def test_every_form_of_file_gives_the_same_result_without_torch_the_network_or_its_code(tmp_path):
    config = tiny.QWEN2 | {"auto_map": {"AutoModelForCausalLM": "modeling.Model", "AutoConfig": "modeling.Config"}}
    tensors = tiny.make_tensors(config)
    directories = single, sharded, pickled = [
        tiny.write_checkpoint(tmp_path / form / "Qwen1.5-1.8B", config) for form in "abc"
    ]
    for directory in directories:
        (directory / "modeling.py").write_text("raise SystemExit('the checkpoint ran')")
        if directory != single:
            (directory / "model.safetensors").unlink()
    places = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, sharded / shard)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (pickled / "pytorch_model.bin").write_bytes(make_archive(tensors))
    script = """
import json, sys
sys.modules.update(torch=None, transformers=None)
sys.addaudithook(lambda event, _: event.startswith("socket.") and sys.exit(event))
import edgeinfer
print(json.dumps([edgeinfer.load(f, device="cpu", threads=1).forward("Hi").logits[-1].tolist() for f in sys.argv[1:]]))
"""
    with load(single) as model:
        assert child(script, *directories) == [model.forward("Hi").logits[-1].tolist()] * 3


@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 8)])
def test_an_adapter_counts_at_its_scale_and_leaves_the_base_as_it_was(rslora, scale, tmp_path):
    settings = {"r": 16, "lora_alpha": 32, "use_rslora": rslora}
    base, adapter, merged = write_adapter_case(tmp_path, tiny.LLAMA, {Q: scale}, {Q: 16}, **settings)
    before, adapted, after, expected = (
        np.array([logprob.logprob for logprob in edgeinfer.run(IDS, source, adapter=lora, **options).logprobs])
        for source, lora in ((base, None), (base, adapter), (base, None), (merged, None))
        for options in [GREEDY | {"max_new_tokens": 4, "logprobs": 0, "threads": 1}]
    )
    assert np.array_equal(adapted, expected) and np.array_equal(after, before) and not np.array_equal(adapted, before)
