"""32 clients against `retifuse serve` for a minute, beside `predict` on the same files. Linux only.

python benchmarks/serving.py FOLDER

The clients share the machine with the server.
"""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import retifuse
from retifuse.images.discovery import find_images

CLIENTS, SECONDS = 32, 60
HEADERS = {"Content-Type": "multipart/form-data; boundary=retifuse-benchmark"}
OPENING = (
    b'--retifuse-benchmark\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
)


def client(port, bodies, deadline):
    """The seconds of each request, and the number of failures."""
    connection, seconds, failures = http.client.HTTPConnection("127.0.0.1", port), [], 0
    while (start := time.monotonic()) < deadline:
        connection.request("POST", "/v1/predict", next(bodies), HEADERS)
        response = connection.getresponse()
        content = response.read()
        failures += response.status != 200 or json.loads(content)[0]["status"] == "error"
        seconds.append(time.monotonic() - start)
    return seconds, failures


def megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) // 1024


if __name__ == "__main__":
    paths, predictor = find_images(Path(sys.argv[1])).images, retifuse.load()
    predictor.predict(paths[0])
    start = time.monotonic()
    predictor.predict(paths)
    direct = len(paths) / (time.monotonic() - start)

    bodies = cycle(
        [OPENING + path.read_bytes() + b"\r\n--retifuse-benchmark--\r\n" for path in paths]
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "retifuse", "serve", "--no-workspace", "--port", str(port)]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        server.stderr.readline()
        start = time.monotonic()
        clients = [pool.submit(client, port, bodies, start + SECONDS) for _ in range(CLIENTS)]
        memory = [time.sleep(SECONDS / 6) or megabytes(server) for _ in range(6)]
        seconds, failures = zip(*(one.result() for one in clients), strict=True)
        waits = sorted(wait for own in seconds for wait in own)
        served = len(waits) / (time.monotonic() - start)
        server.terminate()
    figures = {"predict": direct, "serve": served, "share": served / direct}
    figures["seconds_95"] = waits[len(waits) * 95 // 100]
    rounded = {key: round(value, 2) for key, value in figures.items()}
    print(json.dumps(rounded | {"requests": len(waits), "failures": sum(failures), "mb": memory}))
