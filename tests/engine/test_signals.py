"""An exception from a signal handler reaches the caller unchanged, and leaves the model usable for every thread."""

import gc
import itertools
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import edgeinfer
from support import tiny_vision
from support.runs import (
    GREEDY,
    assert_cache_released,
    force_speculation,
    generate_baseline,
    record_steps,
    run_to_completion,
)

PACKAGE_DIRECTORY = Path(edgeinfer.__file__).parent
# Among two tokens a completion repeats itself, so that draft tokens are proposed, accepted and rejected.
TWO_TOKENS = GREEDY | {"logit_bias": {3: 50, 4: 50}}


@contextmanager
def raise_on_signal(signal_number, error_type):
    """Yields the list of exceptions that the handler has raised."""
    errors = []

    def raise_error(signal_number, frame):
        errors.append(error_type("from the handler"))
        raise errors[-1]

    previous_handler = signal.signal(signal_number, raise_error)
    try:
        yield errors
        assert signal.getsignal(signal_number) is raise_error
    finally:
        signal.signal(signal_number, previous_handler)


def signal_at_each_line(signal_number, path_prefixes, action):
    """Repeats `action`, raising the signal at one new source line each time. Yields what each run raised, or None."""
    visited_lines = set()
    prefixes = tuple(str(PACKAGE_DIRECTORY / prefix) for prefix in path_prefixes)

    def trace(frame, event, argument):
        nonlocal has_signaled
        if has_signaled or not frame.f_code.co_filename.startswith(prefixes):
            return None
        line = (frame.f_code, frame.f_lineno)
        if event == "line" and line not in visited_lines:
            visited_lines.add(line)
            has_signaled = True
            signal.raise_signal(signal_number)
        return trace

    previous_trace = sys.gettrace()
    has_signaled = True
    while has_signaled:
        has_signaled = False
        raised_error = None
        try:
            sys.settrace(trace)
            action()
        except BaseException as error:
            raised_error = error
        finally:
            sys.settrace(previous_trace)
        assert has_signaled == (raised_error is not None)
        yield raised_error


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # signals in a generator's finalizer
@pytest.mark.parametrize(
    ("architecture", "signal_number", "error_type"),
    [("qwen3.5", signal.SIGINT, KeyboardInterrupt), ("gemma3", signal.SIGUSR1, TimeoutError)],
)
def test_signal_at_any_engine_line_harms_no_request(
    get_checkpoint_directory, monkeypatch, architecture, signal_number, error_type
):
    force_speculation(monkeypatch)
    model = edgeinfer.load(get_checkpoint_directory(architecture), threads=1)
    prompt = [3, 4] * 20
    expected = generate_baseline(get_checkpoint_directory(architecture), prompt, 6, **TWO_TOKENS)
    session = model.session()
    other_request = model.submit(prompt, max_new_tokens=6, **TWO_TOKENS)

    def use_session():
        session.forward(prompt[:9])
        session.generate(prompt[9:], max_new_tokens=6, **TWO_TOKENS)

    traced_paths = ["engine", "api/session.py", "common/concurrency.py"]
    with raise_on_signal(signal_number, error_type) as handler_errors:
        for error in signal_at_each_line(signal_number, traced_paths, use_session):
            assert error is None or error is handler_errors[-1]
            assert len(session) in (0, 9, 46)
            session.rewind(min(len(session), 9))
            assert session.generate(prompt[len(session) :], max_new_tokens=6, **TWO_TOKENS).tokens == expected
            session.close()
            assert run_to_completion(model, other_request) == [expected]
            assert_cache_released(model)
            session = model.session()
            other_request = model.submit(prompt, max_new_tokens=6, **TWO_TOKENS)
    assert len(handler_errors) > 300


def test_handler_error_is_never_reported_as_a_damaged_file(tmp_path):
    class HandlerError(TimeoutError, ValueError):
        """Of both kinds that file readers translate."""

    directory = tiny_vision.write_checkpoint(tmp_path / "model", "qwen2-vl")
    image_path = tiny_vision.save_image(tmp_path / "image.png", tiny_vision.IMAGES[2])
    model = edgeinfer.load(directory, weights="float", threads=1)
    prompt = tiny_vision.make_messages(image_path)
    expected = model.tokenize(prompt)
    with raise_on_signal(signal.SIGUSR1, HandlerError) as handler_errors:
        for error in signal_at_each_line(
            signal.SIGUSR1, ["checkpoint", "inputs", "media"], lambda: model.embed(prompt)
        ):
            assert error is None or error is handler_errors[-1]
    assert len(handler_errors) > 100
    assert model.tokenize(prompt) == expected


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3.5"])
def test_interrupted_shared_step_leaves_the_other_request(get_checkpoint_directory, monkeypatch, architecture):
    force_speculation(monkeypatch)
    model = edgeinfer.load(get_checkpoint_directory(architecture))
    prompt = [3, 4] * 20
    other_request = model.submit(prompt, max_new_tokens=30, **GREEDY)
    executor = model.engine.runner.executor

    class InterruptedExecutor:
        def run(self, batch):
            executor.run(batch)
            raise KeyboardInterrupt

    for _ in range(5):
        model.scheduler.step()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model.engine.runner, "executor", InterruptedExecutor())
            model.generate([1])
    assert run_to_completion(model, other_request) == [
        generate_baseline(get_checkpoint_directory(architecture), prompt, 30)
    ]
    assert_cache_released(model)


def test_error_that_a_finalizer_swallowed_still_ends_the_call(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama, threads=1)
    steps = record_steps(model, monkeypatch)

    def generate_prompts():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGUSR1)
        yield [1, 2]

    with raise_on_signal(signal.SIGUSR1, TimeoutError), pytest.raises(TimeoutError):
        model.generate_batch(generate_prompts(), **GREEDY)
    assert steps == []


def test_2000_timeouts_leave_every_result_unchanged(get_checkpoint_directory):
    model = edgeinfer.load(get_checkpoint_directory("qwen3.5"), threads=1)
    expected = generate_baseline(get_checkpoint_directory("qwen3.5"), "Hello", 8)
    is_done = threading.Event()
    delays = random.Random(0)

    def generate_until_done():
        for count in itertools.count(1):
            assert model.generate("Hello", max_new_tokens=8, **GREEDY).tokens == expected
            if is_done.wait(0.02):
                return count

    with raise_on_signal(signal.SIGALRM, TimeoutError) as handler_errors, ThreadPoolExecutor(1) as pool:
        other_thread = pool.submit(generate_until_done)
        gc.disable()  # Python would discard an exception that is raised in a collector callback between two calls
        try:
            for _ in range(2000):
                with pytest.raises(TimeoutError) as raised:
                    signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 2e-3))
                    while True:
                        model.generate("Hello", **GREEDY)
                assert raised.value is handler_errors.pop()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            gc.enable()
            is_done.set()
        assert other_thread.result(timeout=60) > 1
    assert model.generate("Hello", max_new_tokens=8, **GREEDY).tokens == expected
    assert_cache_released(model)
