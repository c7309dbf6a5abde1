"""Compares models that cache, batch and speculate with a baseline model that does none of that."""

import functools
import itertools
import os

import numpy as np

import edgeinfer
from edgeinfer.common import hardware
from edgeinfer.engine import speculation
from support import tiny

# Full attention, a sliding window, a recurrent state, and RoPE frequencies that switch at a length.
CACHE_ARCHITECTURES = ("qwen2", "gemma3", "qwen3.5", "phi3-growing")
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "25"))
GREEDY = {"temperature": 0, "ignore_eos": True}


@functools.cache
def load_baseline_model(directory, **settings):
    return edgeinfer.load(directory, prefix_cache=0, threads=1, **settings)


def generate_baseline(directory, prompt, token_count, settings=(), **options):
    model = load_baseline_model(directory, **dict(settings))
    return model.generate(prompt, max_new_tokens=token_count, speculate=False, **GREEDY | options).tokens


def make_token_ids(seed, count):
    return np.random.default_rng(seed).integers(0, tiny.VOCAB_SIZE, count).tolist()


def force_speculation(monkeypatch, max_draft_tokens=5):
    """Replaces the timing-based cost model: every available draft is used, and a draft model is preferred."""

    def plan_draft(self, acceptance_rates, batch_size, proposal_cost=0):
        return speculation.DraftPlan(1 + (proposal_cost > 0), min(len(list(acceptance_rates)), max_draft_tokens))

    monkeypatch.setattr(speculation.CostModel, "plan_draft", plan_draft)


def record_steps(model, monkeypatch):
    """Returns a list that receives, for each step, the token count of each sequence in it."""
    steps = []
    execute_batch = model.engine.runner.execute_batch

    def record_and_execute(batch, top_k):
        steps.append([scheduled.token_count for scheduled in batch])
        return execute_batch(batch, top_k)

    monkeypatch.setattr(model.engine.runner, "execute_batch", record_and_execute)
    return steps


def run_to_completion(model, *requests):
    """Steps until the model is idle, and returns the tokens of each request."""
    while model.scheduler.step():
        pass
    return [[token for chunk in request.take() for token in chunk.tokens] for request in requests]


def limit_page_count(model, monkeypatch, page_count):
    """Makes memory run out at `page_count` pages of a model with one cache group. Returns that group's pool."""
    [group] = model.engine.kv_cache.groups
    pool = group.pool
    monkeypatch.setattr(hardware, "get_available_memory", lambda: (page_count - pool.block_count) * pool.block_bytes)
    return pool


def assert_cache_released(model):
    """Checks that no request or block is left."""
    model.scheduler.step()
    assert (model.scheduler.running, model.scheduler.waiting) == (0, 0)
    assert [engine.kv_cache.used_bytes for engine in (model.engine, model.engine.draft or model.engine)] == [0, 0]


def run_session_actions(model, reference_model, actions, path):
    """Applies (action, size) pairs to a session, and checks it against a plain array of its embeddings."""
    session = model.session()
    history = np.empty((0, tiny.HIDDEN_SIZE), np.float32)

    def extend_history(prompt):
        return np.concatenate([history, reference_model.embed(prompt)]) if len(prompt) else history

    for action, size in actions:
        # An odd size gives repetitive ids, for which the n-gram proposer finds drafts.
        prompt = [index % 3 for index in range(size)] if size % 2 else make_token_ids(size, size)
        if action in ("forward_ids", "forward_embeddings"):
            if action == "forward_embeddings":
                prompt = tiny.make_random_array(str(size), size, tiny.HIDDEN_SIZE)
            history = extend_history(prompt)
            for actual, expected in zip(session.forward(prompt), reference_model.forward(history), strict=True):
                np.testing.assert_array_equal(actual, expected[-size:])
        elif action in ("generate", "partial_stream") or (action == "continue" and len(history)):
            if action == "continue":
                prompt = None
            else:
                history = extend_history(prompt)
            expected = reference_model.generate(history, max_new_tokens=12, speculate=False, **GREEDY).tokens
            stream = session.stream(prompt, max_new_tokens=12, **GREEDY)
            read_count = 4 if action == "partial_stream" else None
            tokens = [chunk.tokens[0] for chunk in itertools.islice(stream, read_count)]
            assert tokens == expected[:read_count]
            history = extend_history(tokens)
        elif action == "rewind":
            history = history[: max(len(history) - size, 0)]
            session.rewind(len(history))
        elif action == "reopen":
            session.save(path)
            session = model.session(path)
        elif action == "evict":
            other_prompts = [make_token_ids(size + index, 400) for index in range(size % 9)]
            model.generate_batch([extend_history([size]), *other_prompts], max_new_tokens=2)
        else:
            assert action == "continue", action
        assert len(session) == len(history)
    session.close()
