"""The prefix cache speeds up a conversation, but reveals nothing of another client's prompt."""

import pytest

from support.servers import CHAT_PATH, COMPLETIONS_PATH, LETTER_BIAS, make_user_message

IDENTITY_FIELDS = ("cache_salt", "prompt_cache_key", "user", "safety_identifier")


def get_cached_tokens(client, text, path=COMPLETIONS_PATH, **fields):
    prompt = {"prompt": text} if path == COMPLETIONS_PATH else {"messages": [make_user_message(text)]}
    response = client.send_request(path, {**prompt, "max_tokens": 1, **fields})
    return response.body["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("path", [CHAT_PATH, COMPLETIONS_PATH])
def test_every_job_gets_an_unambiguous_cache_salt(model, client, monkeypatch, path):
    original_submit = model.submit
    salts = []

    def record_and_submit(prompt, **options):
        salts.append(options["cache_salt"])
        return original_submit(prompt, **options)

    monkeypatch.setattr(model, "submit", record_and_submit)
    identities = [{}, *({name: "ab"} for name in IDENTITY_FIELDS), {"user": {"id": "ab"}}, {"user": "None"}]
    identities += [{"cache_salt": "a", "user": "b"}, {"cache_salt": "", "user": "ab"}]
    for identity in identities * 2:
        get_cached_tokens(client, "Hi", path, **identity)
    assert all(salts)
    assert len(set(salts)) == len(identities)
    assert salts[: len(identities)] == salts[len(identities) :]


def test_continued_conversation_keeps_its_cache(client):
    messages = [make_user_message("A long enough question, " * 8)]
    first = client.create_chat(messages, max_tokens=4, logit_bias=LETTER_BIAS, user="alice")
    messages += [first.choices[0].message, make_user_message("And?")]
    second = client.create_chat(messages, max_tokens=1, user="alice")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize("path", [CHAT_PATH, COMPLETIONS_PATH])
def test_cached_tokens_do_not_confirm_a_pin_digit_by_digit(client, path):
    prefix = f"{path}: a system prompt that everybody knows, long enough to fill a page. My PIN is "
    get_cached_tokens(client, prefix + "314159", path)
    probes = ["000000", "300000", "310000", "314000", "314100", "314150"]
    assert {get_cached_tokens(client, prefix + probe, path) for probe in probes} == {64}


@pytest.mark.parametrize("field", IDENTITY_FIELDS)
def test_partitions_share_nothing(client, field):
    text = field * 30
    counts = [get_cached_tokens(client, text, **{field: value}) for value in ("alice", "bob", "alice")]
    assert counts == [0, 0, len(text) - 1]


def test_cache_prompt_false_neither_reads_nor_writes(client):
    text = "Do not keep this. " * 8
    counts = [get_cached_tokens(client, text, cache_prompt=flag) for flag in (False, True, False, True)]
    assert counts == [0, 0, 0, len(text) - 1]
