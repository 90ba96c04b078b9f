"""The processes that a measurement needs. They end with the `with` block."""

import contextlib
import functools
import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.netns.namespace import wait_for

LOOPBACK = "127.0.0.1"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
MOBISTREAM = str(Path(sys.executable).with_name("mobistream"))
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
# So that glibc neither maps each large block afresh nor gives the heap's top back.
TUNED = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


class Rig(contextlib.ExitStack):
    def __init__(self, *, tuned=False):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MALLOC_", "MOBISTREAM_"))
        }
        self.env |= {"MOBISTREAM_HOME": str(self.folder), "MOBISTREAM_LISTEN": f"{LOOPBACK}:0"}
        self.env["MOBISTREAM_RUNTIME_DIR"] = str(self.folder / "run")
        self.env |= {"MOBISTREAM_LAN": "0", "XDG_CACHE_HOME": str(self.folder / "cache")}
        self.env |= TUNED if tuned else {}

    def start(self, *command, host=None, **options):
        """On this machine, or on a `host` of a lab."""
        if host:
            return host.start(*command, env=self.env, **options)
        process = self.enter_context(subprocess.Popen(command, env=self.env, **options))
        self.callback(process.kill)
        return process

    def worker(self, contender, host=None, address=None, core=None):
        """A function that calls a method of a new `benchmarks.worker.Worker`."""
        address = address or (host.addresses[0] if host else LOOPBACK)
        command = sys.executable, "-m", "benchmarks.worker", contender, address
        process = self.start(*command, host=host, **PIPES)
        if core is not None:
            os.sched_setaffinity(process.pid, [sorted(os.sched_getaffinity(0))[core]])

        def call(*request):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        return call

    def serve(self, port):
        """Offer a local port with `mobistream serve`, and give the peer to dial."""
        own_id = subprocess.check_output([MOBISTREAM, "id"], env=self.env, text=True).strip()
        listen = f"{LOOPBACK}:{free_port()}"
        options = f"--allow={own_id}", f"--listen={listen}", f"bench={port}"
        serving = self.start(MOBISTREAM, "serve", *options, stderr=subprocess.DEVNULL, **PIPES)
        serving.stdout.readline()
        return f"{own_id}@{listen}"

    def through_mobistream(self, port):
        local = free_port()
        command = MOBISTREAM, "forward", self.serve(port), f"{local}=bench"
        self.start(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return once_listening(local)

    def through_ssh(self, port):
        local = free_port()
        self.start(*self.ssh, "-N", "-L", f"{LOOPBACK}:{local}:{LOOPBACK}:{port}")
        return once_listening(local)

    def proxy(self):
        """The URL of a tinyproxy."""
        config, port = self.folder / "tinyproxy.conf", free_port()
        config.write_text(f"Listen {LOOPBACK}\nPort {port}\nLogLevel Critical\n")
        self.start("tinyproxy", "-d", "-c", config)
        return "{}:{}".format(*once_listening(port))

    @functools.cached_property
    def ssh(self):
        """The command, with OpenSSH's default cipher, and an sshd and keys of our own."""
        key, server = self.folder / "ssh_key", free_port()
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        settings = {"AuthorizedKeysFile": f"{key}.pub", "StrictModes": "no", "PidFile": "none"}
        settings |= {"ListenAddress": f"{LOOPBACK}:{server}", "PasswordAuthentication": "no"}
        self.start(SSHD, "-D", "-f", os.devnull, "-h", key, *_ssh_options(settings))
        once_listening(server)
        settings = {"StrictHostKeyChecking": "no", "UserKnownHostsFile": os.devnull, "Port": server}
        login = f"{getpass.getuser()}@{LOOPBACK}"
        return "ssh", "-q", "-F", os.devnull, "-i", key, *_ssh_options(settings), login


def _ssh_options(settings):
    return [f"-o{name}={value}" for name, value in settings.items()]


def free_port():
    with socket.create_server((LOOPBACK, 0)) as sock:
        return sock.getsockname()[1]


def once_listening(port):
    def is_listening():
        with socket.socket() as sock:
            return sock.connect_ex((LOOPBACK, port)) == 0

    wait_for(is_listening, f"port {port}")
    return LOOPBACK, port
