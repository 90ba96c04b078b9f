"""mobistream in a lab: a nameserver, and a client and a server with one stream between them."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from mobistream import Identity
from tests.netns.namespace import wait_for

EXCHANGE_SIZE = 1 << 18  # more than a window, so that credit has to flow too
NOBODY = 65534
# It keeps one capability, as Python and this project may be in a folder that is closed to others.
UNPRIVILEGED = (
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
)


class Fleet:
    """Gives each host an identity, and runs a nameserver for them on a host of its own."""

    def __init__(self, lab, *hosts, verbose=False, ipv6=True):
        self.lab = lab
        self.verbose = verbose
        self.host = lab.host("nameserver", ipv6=ipv6)
        self.ids = {host: self._enrol(host) for host in (self.host, *hosts)}
        self.contact = f"{self.ids[self.host]}@{self.host.dns_name}"
        self.start_nameserver()

    def environment(self, host):
        """What a mobistream program on `host` needs, as `env` for `Host.start`."""
        outside, inside = host.published or (None, 0)
        return {
            "MOBISTREAM_HOME": str(self._home(host)),
            "MOBISTREAM_NAMESERVER": self.contact,
            "XDG_CACHE_HOME": str(self._home(host) / "cache"),
            "MOBISTREAM_LAN": "1",
            "MOBISTREAM_LISTEN": f":{inside}",
            "MOBISTREAM_ADVERTISE": f":{outside}" if outside else "",
        }

    def start_nameserver(self, *options):
        command = [sys.executable, "-m", "nameserver.main", *options]
        command += [f"--allow={id}" for id in self.ids.values()]
        logs = None if self.verbose else subprocess.DEVNULL
        self.nameserver = self.host.start(*command, env=self.environment(self.host), stderr=logs)

    def kill_nameserver(self):
        self.nameserver.kill()
        self.nameserver.wait()

    def _home(self, host):
        return self.lab.folder / host.label

    def _enrol(self, host):
        identity = Identity.generate()
        self._home(host).mkdir(mode=0o700)
        identity.save(self._home(host) / "identity")
        return identity.id


class End:
    """The handle on an agent."""

    def __init__(self, fleet, host, peer, role, **settings):
        self.host = host
        options = {"role": role, "peer": fleet.ids[peer], "settings": settings}
        options |= {"verbose": fleet.verbose}
        runtime = fleet.lab.folder / "agents"  # a user refuses a folder that root has made
        self.process = host.start(
            *UNPRIVILEGED,
            *(sys.executable, Path(__file__).with_name("agent.py"), json.dumps(options)),
            env=fleet.environment(host) | {"MOBISTREAM_RUNTIME_DIR": str(runtime)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    @property
    def status(self):
        """The fields of `Stream.stats` once it is open, and `state`, `verified` and `finished`."""
        return self.order()

    def order(self, **order):
        self.process.stdin.write(json.dumps(order).encode() + b"\n")
        if not (answer := self.process.stdout.readline()):
            raise ChildProcessError(f"the agent on {self.host.label} failed")
        return SimpleNamespace(**json.loads(answer))


class Pair:
    """Keywords are fields of `Settings` for both ends."""

    def __init__(self, lab, client, server, *, verbose=False, nameserver_ipv6=True, **options):
        self.fleet = Fleet(lab, client, server, verbose=verbose, ipv6=nameserver_ipv6)
        self.server = End(self.fleet, server, client, "server", **options)
        self.client = End(self.fleet, client, server, "client", **options)
        self.ends = self.client, self.server

    def wait_for(self, **fields):
        """Until the status of both ends has these values."""

        def holds():
            return all(fields.items() <= vars(end.status).items() for end in self.ends)

        wait_for(holds, f"both ends to have {fields}")

    def flow(self, rate):
        """Keep sending about `rate` bytes a second each way."""
        for end in self.ends:
            end.order(flow=rate)

    def exchange(self, size=EXCHANGE_SIZE, *, timeout=30):
        """Send `size` more bytes each way, and wait until they have been checked."""
        wait_for(lambda: all(end.status.state != "opening" for end in self.ends), "the stream")
        up, down = (end.status.sent + size for end in self.ends)
        for end in self.ends:
            end.order(send=size)
        wait_for(
            lambda: self.server.status.verified >= up and self.client.status.verified >= down,
            "data to arrive both ways",
            timeout=timeout,
        )

    def finish(self):
        """Close the stream, and tell whether each end got exactly what the other sent."""
        for end in self.ends:
            end.order(finish=True)
        self.wait_for(finished=True)
        client, server = self.client.status, self.server.status
        return (client.sent, server.sent) == (server.verified, client.verified)
