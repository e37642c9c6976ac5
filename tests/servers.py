"""Real servers on loopback, and a link to them that breaks."""

import random
import shutil
import socket
import socketserver
import struct
import threading
from collections import Counter
from contextlib import contextmanager, suppress

from support import BIN, Job, free_port, need

NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    log_format sizes '$uri $status $body_bytes_sent $connection';
    access_log {folder}/access.log sizes;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        absolute_redirect off;
        listen 127.0.0.1:{port};
        location /plain/ {{ alias {root}/; }}
        location /no-ranges/ {{ alias {root}/; max_ranges 0; }}
        location /chunked/ {{ alias {root}/; ssi on; ssi_types *; }}
        location /no-length/ {{ alias {root}/; ssi on; ssi_types *; chunked_transfer_encoding off; }}
        location /moved/ {{ rewrite ^/moved/(.*) /plain/$1 redirect; }}
        location /private/ {{ alias {root}/; auth_basic faces; auth_basic_user_file {folder}/users; }}
    }}
}}
"""


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def nginx(root, folder):
    """Yields its port. It serves `root` in several manners, each under its own prefix."""
    program, port = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), free_port()
    need(program, "nginx is not installed")
    (folder / "users").write_text("lab:{PLAIN}secret\n")
    (folder / "nginx.conf").write_text(NGINX.format(root=root, folder=folder, port=port))
    with Job(folder / "log", program, "-e", "stderr", "-c", folder / "nginx.conf") as job:
        job.until(lambda: _listens(port))
        yield port


@contextmanager
def s3(root, folder):
    """Yields the port of moto's server, whose bucket `faces` holds the files under `root`."""
    import boto3

    port = free_port()
    with Job(folder / "log", BIN / "moto_server", "-H", "127.0.0.1", "-p", port) as job:
        job.until(lambda: _listens(port))
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", region_name="us-east-1")
        client.create_bucket(Bucket="faces")
        for path in root.glob("*/*"):
            client.put_object(Bucket="faces", Key=str(path.relative_to(root)), Body=path.read_bytes())
        yield port


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as server:
            self.cut_after = None
            answers = threading.Thread(target=self.pass_answers, args=[server], daemon=True)
            answers.start()
            while request := self.request.recv(1 << 16):
                fault = self.server.next_fault()
                if fault == "503":
                    self.request.sendall(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                if fault == "reset":
                    self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.request.close()
                if fault in ("503", "reset"):
                    break
                self.cut_after = (
                    self.server.chance.randrange(self.server.shortest_cut, 2500) if fault == "cut" else None
                )
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)

    def pass_answers(self, server):
        with suppress(OSError):
            while data := server.recv(1 << 16):
                left = self.cut_after
                if left is not None and len(data) > left:
                    self.request.sendall(data[:left])
                    self.server.faults["cut"] += 1
                    break
                self.cut_after = left and left - len(data)
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


class FaultyLink(socketserver.ThreadingTCPServer):
    """In front of the port `target`: answers some requests with 503, resets some, and cuts some answers short."""

    daemon_threads, request_queue_size = True, 512

    def __init__(self, target, share=0.3, shortest_cut=1):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.share, self.chance, self.faults = target, share, random.Random(0), Counter()
        self.shortest_cut = shortest_cut
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def next_fault(self):
        fault = self.chance.choice(["503", "reset", "cut"]) if self.chance.random() < self.share else None
        if fault in ("503", "reset"):
            self.faults[fault] += 1
        return fault

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)
