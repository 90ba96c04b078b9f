"""Real nginx and HAProxy on loopback, with the configuration in docs/guides/nameserver.md."""

import asyncio
import contextlib
import datetime
import re
import socket
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from mobistream import Identity
from tests import needs
from tests.nameserver.redis_servers import reserve_port

PAGE = Path(__file__).parents[2] / "docs/guides/nameserver.md"
STREAM_MODULE = Path("/usr/lib/nginx/modules/ngx_stream_module.so")
NAME = "ns.example.org"

# What Debian's file has before the part that the page adds.
HAPROXY_DEFAULTS = """
defaults
    mode http
    timeout connect 5000
    timeout client 50000
    timeout server 50000
"""


def printed(language):
    """The page's blocks in that language."""
    blocks = re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```$", PAGE.read_text(encoding="utf-8"))
    assert blocks
    return blocks


@contextlib.asynccontextmanager
async def running(kind, nameserver_port, edit=lambda config: config):
    """Give the port of a front. Its other backend is a website that shows the client's address."""
    needs.require(has_ipv6_loopback(), "needs the address ::1")
    with reserve_port() as public, reserve_port() as private:
        port, site_port = public.getsockname()[1], private.getsockname()[1]

        def local(config):
            config = config.replace("127.0.0.1:7400", f"127.0.0.1:{nameserver_port}")
            config = config.replace("127.0.0.1:8443", f"127.0.0.1:{site_port}")
            config = re.sub(r"(listen |bind ):?443\b", rf"\g<1>127.0.0.1:{port}", config)
            return edit(config.replace("[::]:443", f"[::1]:{port}"))

        site_lines, stream = map(local, printed("nginx"))
        async with contextlib.AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            command = nginx_command(folder, site_lines, stream if kind == "nginx" else "")
            await stack.enter_async_context(serving(command, site_port))
            if kind == "haproxy":
                (folder / "haproxy").write_text(HAPROXY_DEFAULTS + local(*printed("haproxy")))
                command = needs.program("haproxy", "haproxy"), "-db", "-f", folder / "haproxy"
                await stack.enter_async_context(serving(command, port))
            yield port


def nginx_command(folder, site_lines, stream):
    program = needs.program("nginx", "nginx-light")
    needs.require(STREAM_MODULE.exists(), "needs the package libnginx-mod-stream")
    (folder / "site.pem").write_bytes(key_and_certificate())
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    (folder / "nginx").write_text(f"""
        load_module {STREAM_MODULE};
        daemon off;
        master_process off;
        pid {folder}/pid;
        events {{ worker_connections 768; }}
        {stream}
        http {{
            access_log off;
            {"".join(f"{kind}_temp_path {folder};" for kind in kinds)}
            server {{
                {site_lines}
                ssl_certificate site.pem;
                ssl_certificate_key site.pem;
                return 200 "website for $remote_addr";
            }}
        }}
    """)
    return program, "-e", "stderr", "-c", folder / "nginx"


def key_and_certificate():
    key, pem = Identity.generate().private_key, serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "www.example.org")])
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(key, None)
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(pem)


@contextlib.asynccontextmanager
async def serving(command, port):
    process = await asyncio.create_subprocess_exec(*command)
    try:
        while not listens(port):
            assert process.returncode is None, f"{command[0]} would not start"
            await asyncio.sleep(0.005)
        yield
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def has_ipv6_loopback():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
