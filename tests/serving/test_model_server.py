"""End to end through the real TensorFlow Serving binary, where it is installed."""

import http.client
import json
import shutil
import socket
import subprocess
import time

import pytest

import tf_energy

SERVER = shutil.which("tensorflow_model_server")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def post(port, method, body):
    """Returns the answer, waiting up to a minute for the model to load."""
    for _ in range(120):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        try:
            connection.request("POST", f"/v1/models/scorer:{method}", json.dumps(body))
            response = connection.getresponse()
            if response.status != http.HTTPStatus.NOT_FOUND:
                return json.load(response)
        except ConnectionRefusedError:
            pass
        finally:
            connection.close()
        time.sleep(0.5)
    pytest.fail("The server did not load the model.")


@pytest.mark.skipif(SERVER is None, reason="tensorflow_model_server is not on PATH")
def test_rest_api(scorer, tmp_path):
    tf_energy.export(scorer(classify=lambda outputs: outputs["output"] * [0, 1]), tmp_path)
    port = free_port()
    flags = [f"--port={free_port()}", f"--rest_api_port={port}", "--model_name=scorer"]
    rows = [{"x": 0.5, "word": "ab", "count": 1}]
    with subprocess.Popen([SERVER, *flags, f"--model_base_path={tmp_path}"]) as server:
        try:
            assert post(port, "predict", {"instances": rows}) == {"predictions": [[4]]}
            regress = {"signature_name": "regress", "examples": [*rows, {"count": 1}]}
            assert post(port, "regress", regress) == {"results": [4, -1]}
            classify = {"signature_name": "classify", "examples": rows}
            assert post(port, "classify", classify) == {"results": [[["0", 0], ["1", 4]]]}
        finally:
            server.terminate()
