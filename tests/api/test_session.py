"""After any sequence of appends, rewinds, saves and evictions, a session's results equal an uncached run's.

FUZZ_EXAMPLES scales the property tests.
"""

import copy
import gc
import json
import pickle
import shutil
import stat
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save

import edgeinfer
from edgeinfer.api import session_file
from support import DATA_DIRECTORY, tiny, tiny_vision
from support.runs import (
    CACHE_ARCHITECTURES,
    EXAMPLES,
    GREEDY,
    assert_cache_released,
    force_speculation,
    generate_baseline,
    load_baseline_model,
    make_token_ids,
    record_steps,
    run_session_actions,
)

STORED = DATA_DIRECTORY / "sessions"
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
ACTIONS = ["forward_ids", "forward_embeddings", "generate", "partial_stream", "continue", "rewind", "reopen", "evict"]


@pytest.mark.parametrize("kind", CACHE_ARCHITECTURES)
@settings(with_fixtures, max_examples=EXAMPLES)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.sampled_from([1, 2, 7, 31, 63, 64, 65, 134])), min_size=4, max_size=10
    )
)
def test_any_history_matches_the_uncached_baseline(get_checkpoint_directory, tmp_path, monkeypatch, kind, actions):
    force_speculation(monkeypatch)
    with edgeinfer.load(get_checkpoint_directory(kind), prefix_cache=1, context=2048, threads=1) as model:
        run_session_actions(
            model, load_baseline_model(get_checkpoint_directory(kind), context=2048), actions, tmp_path / "saved"
        )
        gc.collect(1)
        assert_cache_released(model)


@pytest.mark.parametrize("kind", CACHE_ARCHITECTURES[:3])
def test_hidden_states_token_by_token(get_checkpoint_directory, monkeypatch, kind):
    model, rows = edgeinfer.load(get_checkpoint_directory(kind)), tiny.make_random_array("rows", 8, tiny.HIDDEN_SIZE)
    expected, session = model.forward(rows).hidden, model.session()
    steps = record_steps(model, monkeypatch)
    actual = [session.forward(part).hidden for part in (rows[:5], rows[5:6], rows[6:7], rows[7:])]
    np.testing.assert_array_equal(np.concatenate(actual), expected)
    assert steps == [[5], [1], [1], [1]]


@pytest.mark.parametrize("ending", [{"logit_bias": {257: 1000}}, {"logit_bias": {97: 1000}, "max_new_tokens": 3}])
def test_text_continues_the_conversation(tiny_llama, ending):
    model = edgeinfer.load(tiny_llama)
    session, system = model.session(), {"role": "system", "content": "Be brief."}
    messages = [system, {"role": "user", "content": "Hi"}]
    messages += [{"role": "assistant", "content": session.generate(messages, **ending).text}]
    messages += [{"role": "user", "content": "And?"}]
    actual, expected = session.forward("And?").logits, model.forward(messages).logits
    assert len(session) == len(expected)
    np.testing.assert_array_equal(actual, expected[-len(actual) :])
    session.forward("xy", chat=False)
    assert len(session) == len(expected) + 2


@pytest.mark.parametrize("kept", [0, 40])
@pytest.mark.parametrize("call", ["forward", "generate"])
def test_a_rewind_restores_the_short_rope_factors(get_checkpoint_directory, kept, call):
    directory, prompt = get_checkpoint_directory("phi3-growing"), make_token_ids(0, 100)
    session = edgeinfer.load(directory, threads=1).session()
    session.forward(prompt)
    session.rewind(kept)
    for token in (1, 2):
        logits = session.forward([token]).logits
    if call == "forward":
        np.testing.assert_array_equal(
            logits, load_baseline_model(directory).forward([*prompt[:kept], 1, 2]).logits[-1:]
        )
    else:
        assert session.generate(max_new_tokens=12, **GREEDY).tokens == generate_baseline(
            directory, [*prompt[:kept], 1, 2], 12
        )


@pytest.mark.parametrize("size", [1, 200])
def test_a_recurrent_session_recomputes_few_tokens_after_a_short_rewind(get_checkpoint_directory, size):
    directory, prompt = get_checkpoint_directory("qwen3.5"), make_token_ids(0, 200)
    session = edgeinfer.load(directory, threads=1).session()
    for start in range(0, 200, size):
        session.forward(prompt[start : start + size])
    result = session.generate(max_new_tokens=3, **GREEDY)
    assert (result.stats.cached_tokens, result.tokens) == (
        192 if size == 1 else 168,
        generate_baseline(directory, prompt, 3),
    )


@pytest.mark.parametrize("architecture", ["qwen2-vl", "qwen3-vl", "qwen3.5", "smolvlm", "minicpm-v"])
def test_images_through_turns_rewinds_files_and_batches(tmp_path, architecture):
    directory = tiny_vision.write_checkpoint(tmp_path / "model", architecture)
    model, reference_model = (
        edgeinfer.load(directory, threads=1, context=2048),
        load_baseline_model(directory, context=2048),
    )
    first, second = (tiny_vision.make_messages(image) for image in tiny_vision.IMAGES[:2])
    whole = [*first, {"role": "assistant", "content": "\n"}, *second]
    rows, expected, session = reference_model.embed(whole), reference_model.forward(whole).logits, model.session()
    count = 1 if architecture == "minicpm-v" else 2  # the others' template leaves a newline to the model
    session.generate(first, max_new_tokens=count, logit_bias={10: 1000})
    session.save(tmp_path / "saved")
    for one in (session, model.session(tmp_path / "saved")):
        actual = one.forward(second).logits
        assert len(one) == len(expected)
        np.testing.assert_array_equal(actual, expected[-len(actual) :])

    inside = np.flatnonzero(rows.ids < 0)[-2]  # of the second image
    cut = {name: part[:inside] for name in ("positions", "extras") if (part := getattr(rows, name)) is not None}
    session.rewind(inside)
    completion = session.generate(max_new_tokens=5, **GREEDY).tokens
    assert completion == generate_baseline(
        directory, edgeinfer.Embeddings(rows.rows[:inside], **cut), 5, {"context": 2048}.items()
    )

    prompts = [whole, second, first, "Hi"]
    completions = [generate_baseline(directory, prompt, 5, {"context": 2048}.items()) for prompt in prompts]
    for _ in range(2):
        results = model.generate_batch(prompts, max_new_tokens=5, **GREEDY)
        assert [result.tokens for result in results] == completions
    assert results[0].stats.cached_tokens >= len(expected) - 32


@pytest.mark.parametrize("native", [False, True])
def test_a_tool_result_continues_the_conversation(tmp_path, native):
    """The template that knows tools marks the completions since the last user message, as Qwen3.5's does."""
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"max_position_embeddings": 2048})
    if native:
        (directory / "chat_template.jinja").write_text(
            "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
            "{% if m.role == 'assistant' and messages[-1].role == 'tool' %}(thought){% endif %}{{ m.content }}"
            "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
            "{% endfor %}<|im_start|>assistant"
        )
    model, tools = edgeinfer.load(directory, threads=1), [{"type": "function", "function": {"name": "f"}}]
    result, session = {"role": "tool", "name": "f", "content": "42"}, model.session()
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    whole = model.tokenize([{"role": "user", "content": "Hi"}, called, result], tools=tools)
    end = [index for index, token in enumerate(whole) if token == 257][-2] + 1
    session.forward(whole[:end])
    actual = session.forward([result], tools=tools).logits
    np.testing.assert_array_equal(actual, model.forward(whole).logits[end:])


def test_a_tool_that_the_session_never_listed_is_rejected(tmp_path):
    model = edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"max_position_embeddings": 2048}), threads=1)
    old, new = ({"type": "function", "function": {"name": name}} for name in ("get_time", "get_order"))
    session = model.session()
    session.forward("Hi", tools=[old])
    session.forward("And now?", tools=[old])
    length = len(session)
    with pytest.raises(edgeinfer.Error, match="began without the tool 'get_order'"):
        session.generate("Order 7", tools=[old, new], max_new_tokens=1)
    assert len(session) == length


@pytest.mark.parametrize("reopen", [False, True])
def test_continuing_completes_a_partial_character(tiny_llama, tmp_path, reopen):
    model, texts = edgeinfer.load(tiny_llama, threads=1), []
    session = model.session()
    session.forward("Hi")
    for token in model.tokenize("😀a", chat=False)[-5:]:
        texts.append(session.generate(max_new_tokens=1, logit_bias={token: 1e4}).text)
        if reopen:
            session.save(tmp_path / "saved")
            session = model.session(tmp_path / "saved")
    assert texts == ["\ufffd"] * 3 + ["😀", "a"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copies_are_rejected_since_they_would_share_their_cache(tiny_llama, duplicate):
    model = edgeinfer.load(tiny_llama, threads=1)
    for thing in (model, model.session()):
        with pytest.raises(edgeinfer.Error, match="cannot be copied"):
            duplicate(thing)


def test_a_template_whose_completions_differ_in_length_continues(tmp_path):
    """With a real vocabulary, the placeholders for the last completion may differ in token count."""
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA)
    template = "{% for m in messages %}{{ m.content | replace('2', 'two') }}|{% endfor %}"
    (directory / "chat_template.jinja").write_text(template)
    session = edgeinfer.load(directory, threads=1).session()
    session.forward([97])
    assert len(session.forward("b").logits) == len("|b|")


def test_a_call_that_fails_leaves_the_session(tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.embed_tokens.weight"][300] = np.nan
    model = edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors), weights="float", context=20)
    session = model.session()
    with pytest.raises(edgeinfer.InputError, match="empty"):
        session.generate()
    session.forward([1, 2, 3])
    for call in (
        lambda: session.forward([4, 300]),
        lambda: session.generate([4], logit_bias={300: 1000}),
        lambda: session.forward([4] * 18),
        lambda: session.generate([4] * 17),
        lambda: session.generate([4], top_k=-2),
        lambda: session.rewind(4),
        lambda: session.rewind(-1),
        lambda: session.rewind(1.0),
        lambda: session.save(tmp_path),
        lambda: session.save("\ud800"),
    ):
        with pytest.raises(edgeinfer.Error):
            call()
        assert len(session) == 3
    np.testing.assert_array_equal(session.forward([5]).logits, model.forward([1, 2, 3, 5]).logits[3:])


def test_a_later_call_ends_an_open_stream(tiny_llama):
    session = edgeinfer.load(tiny_llama).session()
    unread, half_read = session.stream([1]), session.stream([2], **GREEDY)
    next(half_read)
    session.forward([3])
    for stream in (unread, half_read):
        with pytest.raises(edgeinfer.Error, match="later call"):
            next(stream)
    assert len(session) == 3


def test_a_dropped_or_closed_session_frees_its_cache(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    model.session().forward(make_token_ids(0, 99))
    with model.session() as session:
        next(session.stream(make_token_ids(1, 99)))
    assert_cache_released(model)
    with pytest.raises(edgeinfer.Error, match="closed"):
        session.forward([1])


def saved(directory, path, prompt=None, **load):
    with edgeinfer.load(directory, **load) as model, model.session() as session:
        session.forward(prompt or make_token_ids(0, 70))
        session.save(path)
    return path


@pytest.mark.parametrize("kind", CACHE_ARCHITECTURES[:3])
def test_a_reopened_session_recomputes_nothing(get_checkpoint_directory, tmp_path, kind):
    session = edgeinfer.load(get_checkpoint_directory(kind)).session(
        saved(get_checkpoint_directory(kind), tmp_path / "s")
    )
    result = session.generate([9], max_new_tokens=5, **GREEDY)
    assert (result.stats.cached_tokens, result.tokens) == (
        70,
        generate_baseline(get_checkpoint_directory(kind), [*make_token_ids(0, 70), 9], 5),
    )


def test_a_copy_of_the_model_or_another_precision_recomputes_the_cache(tiny_llama, tmp_path):
    path = saved(tiny_llama, tmp_path / "s")
    for directory, weights in ((shutil.copytree(tiny_llama, tmp_path / "copy"), "int8"), (tiny_llama, "float")):
        result = edgeinfer.load(directory, weights=weights).session(path).generate([9], max_new_tokens=5, **GREEDY)
        expected = generate_baseline(directory, [*make_token_ids(0, 70), 9], 5, {"weights": weights}.items())
        assert (result.stats.cached_tokens, result.tokens) == (0, expected)


def test_another_model_rejects_the_file(tiny_llama, tiny_qwen2, tmp_path):
    path, tensors = saved(tiny_llama, tmp_path / "s"), tiny.make_tensors(tiny.LLAMA)
    tensors["model.layers.1.mlp.up_proj.weight"][77, 7] += 1
    tuned = tiny.write_checkpoint(tmp_path / "tuned", tiny.LLAMA, tensors)
    for other in (tiny_qwen2, tuned, tiny.write_checkpoint(tmp_path / "set", tiny.LLAMA | {"rope_theta": 99.0})):
        with pytest.raises(edgeinfer.InputError, match="another model"):
            edgeinfer.load(other).session(path)
    with pytest.raises(edgeinfer.InputError, match=r"70 tokens but the context holds 50"):
        edgeinfer.load(tiny_llama, context=50).session(path)


def test_a_file_holds_nothing_of_other_conversations(tiny_llama, tmp_path):
    model = edgeinfer.load(tiny_llama)
    model.generate([1, 2, 3, *make_token_ids(1, 50)], max_new_tokens=1)
    session = model.session()
    session.generate([1, 2, 3], max_new_tokens=1)
    session.rewind(3)
    session.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == saved(tiny_llama, tmp_path / "alone", [1, 2, 3]).read_bytes()


def test_a_failed_save_keeps_the_old_file_and_a_good_one_its_permissions(tiny_llama, tmp_path, monkeypatch):
    path = saved(tiny_llama, tmp_path / "s")
    path.chmod(0o600)
    old = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(edgeinfer.StorageError, match="No space"):
        patch.setattr("os.fsync", raise_disk_full)
        saved(tiny_llama, path, [1])
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])
    assert stat.S_IMODE(saved(tiny_llama, path, [1]).stat().st_mode) == 0o600
    assert load_file(path)["ids"].tolist() == [1]


def test_missing_foreign_and_newer_files(tiny_llama, tmp_path, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    with pytest.raises(edgeinfer.NotFoundError):
        model.session(tmp_path / "none")
    for foreign in (tiny_llama / "model.safetensors", tiny_llama / "config.json", tmp_path):
        with pytest.raises(edgeinfer.InputError, match="not a complete saved session"):
            model.session(foreign)
    with monkeypatch.context() as patch:
        patch.setattr(session_file, "FORMAT_VERSION", 2)
        saved(tiny_llama, tmp_path / "s")
    with pytest.raises(edgeinfer.UnsupportedError, match="format 2"):
        model.session(tmp_path / "s")


@with_fixtures
@given(st.integers(0, 700) | st.integers(0, 1 << 20), st.integers(0, 255))
def test_any_corruption_is_rejected(tiny_llama, tmp_path, at, flip):
    whole = tmp_path / "whole"
    data = bytearray((whole if whole.exists() else saved(tiny_llama, whole, [1, 2, 3])).read_bytes())
    data[at % len(data)] ^= flip
    (tmp_path / "damaged").write_bytes(data if flip else data[: at % len(data)])
    with pytest.raises(edgeinfer.Error):
        load_baseline_model(tiny_llama).session(tmp_path / "damaged")


ODD_VALUES = [None, -1, 0, 1, 2**24, 2**70, 1.5, "", "x", [], {}, True]
ALTERATIONS = {
    "drop": lambda array, value: None,
    "shorten": lambda array, value: array[:-1],
    "narrow": lambda array, value: array[..., :-1],
    "flatten": lambda array, value: array.reshape(-1),
    "scalar": lambda array, value: np.zeros((), array.dtype),
    "retype": lambda array, value: array.astype(["<f2", "<f8", "<i1", "<u8", "?"][value % 5]),
    "fill": lambda array, value: np.full(array.nbytes, value, np.uint8).view(array.dtype).reshape(array.shape),
}


@pytest.fixture(scope="module")
def saved_image_session(tmp_path_factory):
    """A model and the tensors of a session, by architecture. Together, the two cover every tensor."""

    def make(architecture):
        directory = tiny_vision.write_checkpoint(tmp_path_factory.mktemp(architecture), architecture)
        path = saved(directory, tmp_path_factory.mktemp("saved") / "s", chat, threads=1)
        return edgeinfer.load(directory, threads=1, prefix_cache=0), load_file(path)

    chat = tiny_vision.make_messages(tiny_vision.IMAGES[2])
    return [make("qwen3-vl"), make("qwen3.5")]


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@settings(with_fixtures, max_examples=6 * EXAMPLES)
@given(st.data())
def test_an_altered_file_with_a_valid_checksum_works_or_is_rejected(saved_image_session, tmp_path, data):
    model, tensors = saved_image_session[data.draw(st.integers(0, 1))]
    tensors, manifest = dict(tensors), json.loads(tensors["manifest"].tobytes())
    name = data.draw(st.sampled_from([*sorted(manifest), *sorted(tensors.keys() - {"checksum"}), "header"]))
    if name in manifest:
        manifest[name] = data.draw(st.sampled_from(ODD_VALUES))
        tensors["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    elif name in tensors:
        alter = ALTERATIONS[data.draw(st.sampled_from(list(ALTERATIONS)))]
        tensors[name] = alter(tensors[name], data.draw(st.sampled_from([0, 1, 2, 3, 4, 127, 255])))
    del tensors["checksum"]
    kept = {key: np.array(array, order="C") for key, array in tensors.items() if array is not None}
    file = bytearray(
        save(kept | {"~": np.zeros(4, bool)})[:-4]
    )  # which is written last, and makes way for the checksum
    if name == "header":
        file[data.draw(st.integers(0, 8 + int.from_bytes(file[:8], "little")))] = data.draw(st.integers(0, 255))
    (tmp_path / "altered").write_bytes(file + zlib.crc32(file).to_bytes(4, "little"))
    try:
        with model.session(tmp_path / "altered") as session:
            assert np.isfinite(session.forward([1, 2]).logits).all()
            session.rewind(len(session) // 2)
            session.generate([3], max_new_tokens=2)
    except edgeinfer.Error as error:
        assert "checksum" not in str(error)
    assert_cache_released(model)


def test_format_1_still_opens(get_checkpoint_directory):
    """It has five text tokens and three random embeddings. Never regenerate this file."""
    model = edgeinfer.load(get_checkpoint_directory("qwen3.5"), weights="float")
    session = model.session(STORED / "v1.session")
    rows = np.concatenate(
        [model.embed(tiny.make_prompt_ids(5)), tiny.make_random_array("rows", 3, tiny.HIDDEN_SIZE), model.embed([9])]
    )
    np.testing.assert_array_equal(session.forward([9]).logits, model.forward(rows).logits[-1:])
