"""SeaweedFS as an S3 server, with made-up keys. Start it only where loopback is the only network.

Run one at a time on a machine: its parts find each other through sockets in /tmp, also across networks.
"""

import json
import shutil
import socket
import subprocess
import time

import fsspec
import psutil

ENDPOINT = "http://127.0.0.1:8333"
KEY, SECRET = "madeupaccesskey", "madeupsecretkey"
VARIABLES = {
    "AWS_ENDPOINT_URL": ENDPOINT,
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def is_offline():
    return [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]


def is_installed():
    return bool(shutil.which("weed"))


class Server:
    """It has the bucket `data`. `stop` kills it, and `start` brings it back with its files."""

    def __init__(self, folder):
        self.folder = folder
        user = {"name": "t", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        keys = {"accessKey": "madeupreader", "secretKey": SECRET}
        reader = {"name": "r", "credentials": [keys], "actions": ["Read", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user, reader]}))
        self.fs = fsspec.filesystem("s3", key=KEY, secret=SECRET, endpoint_url=ENDPOINT, use_listings_cache=False)
        self.start()
        self.fs.mkdir("data")

    def start(self):
        words = (
            "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -volume.max=40 "
            "-master.volumeSizeLimitMB=256 -s3 -s3.config=s3.json -s3.port.iceberg=0 "
            "-filer.localSocket=f.sock -s3.localSocket=s.sock"
        )
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(words.split(), cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while not self._is_listening():
            assert time.monotonic() < deadline and self._process.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.1)

    def stop(self):
        self._process.kill()  # It takes half a minute to leave by itself.
        self._process.wait()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 8333)) == 0
