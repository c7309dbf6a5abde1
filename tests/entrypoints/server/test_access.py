"""Access control: API keys, origins and hosts. No request reads a path or fetches a URL."""

import socket

import pytest
from PIL import Image

from support.servers import CHAT_PATH, SHORT_CHAT, assert_error, make_user_message, run_server_thread


def make_chat_body(*content):
    return {"messages": [make_user_message(list(content))]}


def test_no_path_is_read_and_no_url_is_fetched(client, tmp_path):
    path = tmp_path / "private.png"
    Image.new("RGB", (8, 8)).save(path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x.json"
        for source in (url, str(path), path.as_uri()):
            body = make_chat_body({"type": "image_url", "image_url": {"url": source}})
            assert assert_error(client.send_request(CHAT_PATH, body))["code"] == "invalid_image_url"
            body = make_chat_body({"type": "image", "image": source})
            assert assert_error(client.send_request(CHAT_PATH, body))["param"].endswith("type")
            schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": source}}}
            assert_error(client.send_request(CHAT_PATH, SHORT_CHAT | {"response_format": schema}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_other_origins_and_rebound_hosts_are_rejected(client):
    for origin in ("https://other.example", "null", f"http://127.0.0.1:{client.port + 1}"):
        for method in ("POST", "OPTIONS"):
            response = client.send_request(CHAT_PATH, SHORT_CHAT, {"Origin": origin}, method)
            assert assert_error(response, 403)["code"] == "origin_not_allowed"
            assert "access-control-allow-origin" not in response.headers
    assert_error(client.send_request(CHAT_PATH, SHORT_CHAT, {"Content-Type": "text/plain"}), 415)
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", "other.example@localhost"):
        rebound_headers = {"Host": host, "Origin": f"http://{host}"}
        response = client.send_request(CHAT_PATH, SHORT_CHAT, rebound_headers)
        assert assert_error(response, 403)["code"] == "host_not_allowed"
        assert_error(client.send_request("/metrics", None, {"Host": host}), 403)
    for host in ("localhost", "LOCALHOST.:1", "[::1]:8000", "127.0.0.1", "host.docker.internal:8000"):
        assert client.send_request(CHAT_PATH, SHORT_CHAT, {"Host": host}).status == 200


def test_api_key_and_allowed_origin(model):
    origin = "http://localhost:3000"
    requests = [(CHAT_PATH, SHORT_CHAT), ("/v1/models", None), ("/metrics", None), ("/health/../metrics", None)]
    with run_server_thread(model, api_key="k", allowed_origins=[origin]) as client:
        for authorization in ("", "Bearer ", "Bearer K", "Bearer kk", "Basic k", "Bearer \xe9"):
            for path, body in requests:
                response = client.send_request(path, body, {"Authorization": authorization})
                assert assert_error(response, 401)["code"] == "invalid_api_key"
        assert client.send_request("/health").status == 200
        assert client.create_chat("Hi", max_tokens=1).choices

        preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        headers = {"Authorization": "bearer k", "Host": "board.example", "Origin": origin}
        preflight = client.send_request(CHAT_PATH, None, preflight_headers | {"Origin": origin}, "OPTIONS")
        for response in (preflight, client.send_request(CHAT_PATH, SHORT_CHAT, headers)):
            assert (response.status, response.headers["access-control-allow-origin"]) == (200, origin)
        assert_error(client.send_request(CHAT_PATH, SHORT_CHAT, headers | {"Origin": "http://localhost:3001"}), 403)
