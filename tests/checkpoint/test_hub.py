"""The real hub client against a local mock server. The client reads its settings at import, so it runs in a child."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.numpy import save

import edgeinfer
from support import tiny
from support.protobufs import Graph
from support.torch_archives import make_archive

COMMIT = "a" * 40
MODEL_FILES = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "model.safetensors.index.json": b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}',
    "1.safetensors": save({"a": np.zeros(1)}),
    "2.safetensors": save({"b": np.zeros(1)}),
}
UNUSED_FILES = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "modeling.py"], b"x")
NUMBERED_SHARDS = {f"model-0000{index}-of-00002.safetensors": MODEL_FILES[f"{index}.safetensors"] for index in (1, 2)}
# Zeroes the final norm, and so the hidden states.
ADAPTER_FILES = {
    "adapter_config.json": b'{"base_model_name_or_path": "owner/base"}',
    "adapter_model.safetensors": save({"base_model.model.model.norm.weight": np.zeros(96, np.float32)}),
    "chat_template.jinja": b"A",
}
EXPORT = Graph(location="model.onnx_data").add(
    {"model.embed_tokens.weight": np.ones((2, 2), np.float32), "model.layers.0.norm.weight": np.ones(2, np.float32)}
)
REPOS = {
    "owner/pickle": {
        "model.ckpt": make_archive({"c": np.ones(1, np.float32)}),
        "config.json": b"{}",
        "model.onnx": b"x",
    },
    "owner/onnx": {"model.onnx": EXPORT.model(), "model.onnx_data": EXPORT.external, "config.json": b"{}"},
    "owner/model": MODEL_FILES | UNUSED_FILES,
    "owner/gated": MODEL_FILES,
    "owner/gguf": {"model.gguf": b"x"},
    "owner/awq": MODEL_FILES | {"config.json": b'{"quantization_config": {"quant_method": "awq"}}'},
}
LIST_TENSORS_SCRIPT = """
import sys
from edgeinfer.checkpoint import open_checkpoint
from edgeinfer.common.errors import Error
for source in sys.argv[1:]:
    try:
        print(*sorted(open_checkpoint(source).tensors))
    except Error as error:
        print(type(error).__name__, error)
"""
# Takes a model and an optional adapter.
LOAD_SCRIPT = """
import sys, edgeinfer
try:
    model = edgeinfer.load(sys.argv[1], weights="float", threads=1, adapter=(sys.argv[2:] or [None])[0])
    print(model.forward([1]).hidden.any(), model.tokenize("Hi"))
except edgeinfer.Error as error:
    print(type(error).__name__, error)
"""
# Imports take most of a client's time, so this does them once, and forks a client for each line of its input.
FORK_SERVER_SCRIPT = """
import json, os, sys, edgeinfer.api.model
from huggingface_hub import constants, model_info, snapshot_download
for line in sys.stdin:
    script, sys.argv[1:], directory, constants.HF_HUB_OFFLINE = json.loads(line)
    constants.HF_HUB_CACHE = f"{directory}/cache/hub"
    if not os.fork():
        os.chdir(directory)
        exec(script, {})
        os._exit(0)
    print("status", os.wait()[1])
"""


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        repo_id = "/".join(parts[:2])
        action = parts[2:3]
        name = "/".join(parts[4:])
        self.server.requests.append((repo_id, name))
        if repo_id not in REPOS:
            return self.send_reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = REPOS[repo_id]
        if action == ["tree"]:
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": compute_etag(data)}
                for path, data in files.items()
            ]
            return self.send_reply(200, json.dumps(tree).encode(), {})
        if action != ["resolve"]:
            info = {"id": repo_id, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            if self.server.dtypes:
                info["safetensors"] = {"parameters": dict.fromkeys(self.server.dtypes, 1), "total": 1}
            return self.send_reply(200, json.dumps(info).encode(), {})
        if repo_id == "owner/gated":
            return self.send_reply(403, b"", {"X-Error-Code": "GatedRepo"})
        if name == self.server.failing_file and self.command == "GET":
            return self.send_reply(400, b"", {})
        return self.send_reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": compute_etag(files[name])})

    do_HEAD = do_GET

    def send_reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class MockHub(ThreadingHTTPServer):
    def reset(self):
        self.requests = []
        self.failing_file = None
        self.dtypes = ()  # which the model info reports

    def get_requested_files(self):
        return {name for _, name in self.requests if name}


def compute_etag(data):
    return hashlib.sha1(data).hexdigest()


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def populate_cache(tmp_path, repo_id, files):
    repo_directory = tmp_path / "cache" / "hub" / f"models--{repo_id.replace('/', '--')}"
    snapshot_files = {f"snapshots/{COMMIT}/{name}": data for name, data in files.items()}
    for name, data in (snapshot_files | {"refs/main": COMMIT.encode()}).items():
        (repo_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (repo_directory / name).write_bytes(data)


@pytest.fixture(scope="module")
def running_hub():
    with MockHub(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(running_hub):
    running_hub.reset()
    return running_hub


@pytest.fixture(scope="module")
def fork_server(running_hub, tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    environment = {
        "PYTHONPATH": ":".join(sys.path),
        "HF_ENDPOINT": f"http://127.0.0.1:{running_hub.server_port}",
        "HF_HOME": home,
        "EDGEINFER_CACHE": home,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # Users set such values to mean "no timeout". They overflow poll() and socket.settimeout(), respectively.
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": str(10**30),
    }
    command = [sys.executable, "-uc", FORK_SERVER_SCRIPT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=home, text=True, **pipes) as process:
        yield process


@pytest.fixture
def run_client(hub, fork_server, tmp_path):
    """A function that runs a script with this test's hub cache, and returns the lines that it prints."""

    def run_script(*arguments, script=LIST_TENSORS_SCRIPT, offline=False):
        print(json.dumps([script, arguments, str(tmp_path), offline]), file=fork_server.stdin, flush=True)
        lines = []
        for line in iter(fork_server.stdout.readline, ""):
            lines.append(line.removesuffix("\n"))
            if line.startswith("status "):
                break
        assert lines[-1] == "status 0"
        return lines[:-1]

    return run_script


@pytest.fixture
def assert_downloads_once(hub, run_client):
    """A function that checks that a first run downloads exactly `expected_files`, and a second makes no request."""

    def check(arguments, expected_output, expected_files, script=LIST_TENSORS_SCRIPT):
        hub.requests.clear()
        assert run_client(*arguments, script=script) == [expected_output]
        assert hub.get_requested_files() == set(expected_files)
        hub.requests.clear()
        assert run_client(*arguments, script=script) == [expected_output]
        assert hub.requests == []

    return check


def test_download_fetches_only_needed_files_resumes_and_then_works_offline(hub, run_client):
    hub.failing_file = "2.safetensors"
    [interrupted_error] = run_client("owner/model")
    assert "downloading it failed" in interrupted_error
    [offline_error] = run_client("owner/model", offline=True)
    assert offline_error.startswith("NotFoundError owner/model") and "HF_HUB_OFFLINE" in offline_error

    hub.failing_file = None
    assert run_client("owner/model") == ["a b"]
    assert hub.get_requested_files() == set(MODEL_FILES)

    hub.requests.clear()
    assert run_client("owner/model") == ["a b"]
    assert hub.requests == []


def test_other_formats_are_downloaded_if_there_is_no_preferred_one(hub, run_client):
    assert run_client("owner/pickle", "owner/onnx") == ["c", "model.embed_tokens.weight model.layers.0.norm.weight"]
    assert ("owner/pickle", "model.onnx") not in hub.requests


def test_onnx_export_in_subdirectory_is_downloaded_once(assert_downloads_once, monkeypatch):
    files = {f"onnx/{name}" if "onnx" in name else name: data for name, data in REPOS["owner/onnx"].items()}
    files["tokenizer.json"] = b"{ }"
    monkeypatch.setitem(REPOS, "owner/nested", files | {"onnx/model_q4.onnx": b"x", "original/model.pth": b"x"})
    assert_downloads_once(["owner/nested"], "model.embed_tokens.weight model.layers.0.norm.weight", files)


def test_errors_are_raised_before_weights_are_downloaded(hub, run_client, tmp_path):
    (tmp_path / "models").mkdir()
    sources = ["owner/gated", "owner/absent", "owner/gguf", "owner/awq", "models/x"]
    gated, absent, gguf, awq, mistyped = run_client(*sources)
    assert "owner/gated is gated" in gated
    assert absent.startswith("NotFoundError owner/absent is neither a directory nor a model on the hub")
    assert gguf.startswith("UnsupportedError") and "GGUF" in gguf
    assert awq.startswith("UnsupportedError") and "AWQ" in awq
    assert "models/x' does not exist" in mistyped
    assert not [name for name in hub.get_requested_files() if name.endswith((".safetensors", ".gguf"))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "no_such_model"}, "no_such_model"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "BITSANDBYTES"),
    ],
)
def test_unsupported_config_is_rejected_before_weights_are_downloaded(changes, message, hub, run_client, monkeypatch):
    hub.dtypes = ["BF16", "U8"]
    files = {"config.json": json.dumps(tiny.LLAMA | changes).encode(), "model.safetensors": b"x"}
    monkeypatch.setitem(REPOS, "owner/unsupported", files)
    [error] = run_client("owner/unsupported", script=LOAD_SCRIPT)
    assert error.startswith("UnsupportedError") and message in error
    assert hub.get_requested_files() == {"config.json"}


def test_stale_quantization_config_and_index_do_not_block_download(hub, assert_downloads_once, monkeypatch):
    hub.dtypes = ["BF16"]
    files = {name: data for name, data in MODEL_FILES.items() if name.endswith(".json")} | NUMBERED_SHARDS
    files["config.json"] = b'{"quantization_config": {"quant_method": "bitsandbytes"}}'
    monkeypatch.setitem(REPOS, "owner/merged", files)
    assert_downloads_once(["owner/merged"], "a b", files)


def test_packed_model_is_downloaded_with_manifest_and_verified(run_client, tiny_llama, tmp_path, monkeypatch):
    files = read_directory(edgeinfer.pack(tiny_llama, tmp_path / "packed"))
    monkeypatch.setitem(REPOS, "owner/packed", files)
    monkeypatch.setitem(REPOS, "owner/edited", files | {"config.json": files["config.json"] + b" "})
    packed, edited = run_client("owner/packed", "owner/edited")
    assert "lm_head.weight:codes" in packed.split()
    assert edited.startswith("CheckpointError") and "config.json is damaged" in edited


def test_adapter_is_downloaded_once_without_unused_files(assert_downloads_once, tiny_llama, monkeypatch):
    monkeypatch.setitem(REPOS, "owner/lora", ADAPTER_FILES | UNUSED_FILES | {"adapter_model.bin": b"x"})
    assert_downloads_once([str(tiny_llama), "owner/lora"], "False [65]", ADAPTER_FILES, LOAD_SCRIPT)


def test_adapter_as_model_downloads_its_base_model(assert_downloads_once, tiny_llama, monkeypatch):
    monkeypatch.setitem(REPOS, "owner/base", read_directory(tiny_llama))
    monkeypatch.setitem(REPOS, "owner/lora", ADAPTER_FILES | {"config.json": b"{}", "training_args.bin": b"x"})
    assert_downloads_once(["owner/lora"], "False [65]", ADAPTER_FILES | REPOS["owner/base"], LOAD_SCRIPT)


def test_template_missing_from_cached_adapter_is_downloaded(assert_downloads_once, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setitem(REPOS, "owner/lora", ADAPTER_FILES)
    populate_cache(tmp_path, "owner/lora", {name: data for name, data in ADAPTER_FILES.items() if "adapter" in name})
    assert_downloads_once([str(tiny_llama), "owner/lora"], "False [65]", ["chat_template.jinja"], LOAD_SCRIPT)


def test_unwritable_cache_raises_storage_error(run_client, tmp_path):
    (tmp_path / "cache").touch()
    [error] = run_client("owner/model")
    assert error.startswith("StorageError") and "HF_HOME" in error


def test_one_vocabulary_format_and_all_settings_are_downloaded(hub, run_client, monkeypatch):
    files = MODEL_FILES | dict.fromkeys(["preprocessor_config.json", "processor_config.json"], b"{}")
    files |= {"chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b"}
    unused_files = dict.fromkeys(["vocab.json", "merges.txt", "qwen.tiktoken", "original/config.json"], b"x")
    monkeypatch.setitem(REPOS, "owner/formats", files | unused_files)
    assert run_client("owner/formats") == ["a b"]
    assert hub.get_requested_files() == set(files)


def test_settings_missing_from_cache_are_downloaded_once(run_client, assert_downloads_once, tmp_path, monkeypatch):
    cached_files = {"config.json": b'{"vision_config": {}}', "tokenizer.json": b"{ }"}
    cached_files |= {"pytorch_model.bin": make_archive({"c": np.ones(1, np.float32)})}
    missing_files = {"preprocessor_config.json": b"{}", "generation_config.json": b"{  }", "chat_template.jinja": b"a"}
    preferred_weights = {"model.safetensors": MODEL_FILES["1.safetensors"]}
    monkeypatch.setitem(REPOS, "owner/partial", cached_files | missing_files | preferred_weights)
    populate_cache(tmp_path, "owner/partial", cached_files)
    assert run_client("owner/partial", offline=True) == ["c"]
    assert_downloads_once(["owner/partial"], "c", missing_files)


def test_single_cached_shard_is_not_a_complete_model(run_client, tmp_path, monkeypatch):
    first_shard = next(iter(NUMBERED_SHARDS))
    settings_names = ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    settings = dict.fromkeys(settings_names, b"{}")
    index = json.dumps({"weight_map": dict(zip("ab", NUMBERED_SHARDS, strict=True))}).encode()
    monkeypatch.setitem(REPOS, "owner/sharded", settings | NUMBERED_SHARDS | {"model.safetensors.index.json": index})
    populate_cache(tmp_path, "owner/sharded", settings | {first_shard: NUMBERED_SHARDS[first_shard]})
    assert run_client("owner/sharded") == ["a b"]
