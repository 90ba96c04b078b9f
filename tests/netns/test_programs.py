"""Unchanged programs over `serve`, `forward` and `connect`, on a real kernel's network."""

import filecmp
import os
import random
import re
import shlex
import subprocess
import sys
import time

import pytest

from mobistream.system.local import WIDE_BUFFER
from tests import needs
from tests.needs import slow
from tests.netns import flood
from tests.netns.lab import Lab
from tests.netns.namespace import wait_for
from tests.netns.programs import PIPES, OpenSsh, Postgres, Site, ask, from_guide

MB = 1_000_000
SLOW_LINK = 100_000  # bytes a second


def start_rsync(site, ssh, source, copy):
    needs.program("rsync", "rsync")
    noise = random.Random(0)
    with source.open("wb") as file:
        file.writelines(noise.randbytes(MB) for _ in range(500))
    copy.touch()
    # In place, to show its progress, and held back, to be still running when the outage comes.
    options = "--inplace", "--bwlimit=35M", f"--rsh={shlex.join(ssh.command)}"
    return site.start(site.laptop, "rsync", *options, source, f"robot:{copy}")


@slow
@pytest.mark.timeout(300)
def test_ssh_rsync_and_a_transaction_survive_moves_of_both_ends_and_an_outage(lab):
    site = Site(lab, nat=True)
    laptop, robot = site.laptop, site.robot
    site.serve("ssh=22", "db=5432")
    ssh, postgres = OpenSsh(site), Postgres(site)
    ssh.listen(22)
    site.forward(15432, "db")

    shell = ssh.start("robot", "sh", stderr=subprocess.PIPE)
    assert ask(shell, "count=0; echo $count") == "0"
    writer, onlooker = postgres.psql(15432), postgres.psql(15432)
    transaction = ask(writer, "create table log (n int); begin; select txid_current();")
    source, copy = lab.folder / "source", lab.folder / "copy"
    rsync = start_rsync(site, ssh, source, copy)

    def all_carry_on(count):
        assert ask(shell, "echo $((count += 1))") == str(count)
        insert = f"insert into log values ({count}) returning txid_current();"
        assert ask(writer, insert) == transaction
        copied = copy.stat().st_size
        wait_for(lambda: copy.stat().st_size > copied + 10 * MB, "rsync to carry on")

    all_carry_on(1)
    laptop.move(nat=True)
    all_carry_on(2)
    robot.move()
    all_carry_on(3)
    lab.move(laptop, robot, nat=True)
    all_carry_on(4)
    with robot.black_hole():
        shell.stdin.write(b"count=$((count + 1))\n")
        writer.stdin.write(b"insert into log values (5);\n")
        time.sleep(30)
        laptop.move()
    all_carry_on(6)

    assert ask(onlooker, "select count(*) from log;") == "0"
    assert ask(writer, "commit; select 'done';") == "done"
    assert ask(onlooker, "select array_agg(n order by n) from log;") == "{1,2,3,4,5,6}"
    assert rsync.wait() == 0
    assert filecmp.cmp(source, copy, shallow=False)
    _, notes = shell.communicate(b"exit 7\n")
    assert shell.returncode == 7
    assert b"the link to robot is down" in notes and notes.endswith(b"is back\n")


@slow
def test_keepalives_end_ssh_in_an_outage_unless_set_as_the_guide_says(lab):
    site = Site(lab)
    site.serve("ssh=22", "strict=23")
    ssh, strict = OpenSsh(site), "ClientAliveInterval 1\nClientAliveCountMax 2\n"
    ssh.listen(22, strict + from_guide("Match"))
    ssh.listen(23, strict)
    script = "echo $$; exec cat"
    as_guided = ssh.start("robot", script)
    asking = ssh.start("-oServerAliveInterval=1", "-oServerAliveCountMax=2", "robot", script)
    asked = ssh.start("-oProxyCommand=mobistream connect robot strict", "robot", script)
    *_, asked_pid = (int(client.stdout.readline()) for client in (as_guided, asking, asked))

    with site.robot.black_hole():
        assert asking.wait(30) == 255
        wait_for(lambda: not os.path.exists(f"/proc/{asked_pid}/fd/0"), "sshd to end the session")
        assert asked.poll() is None  # it can't know yet
    assert asked.wait(30) == 255
    assert ask(as_guided, "still here") == "still here"


def test_the_stanza_turns_off_the_keepalives_of_debians_batch_mode(lab):
    ssh = OpenSsh(Site(lab))
    assert b"\nserveraliveinterval 300\n" in ssh.start("-G", "another").stdout.read()
    assert b"\nserveraliveinterval 0\n" in ssh.start("-G", "robot").stdout.read()


@pytest.fixture
def slow_site(namespaces):
    with Lab(round_trip=0.05) as lab:
        site = Site(lab)
        site.laptop.throttle(SLOW_LINK)
        # A target's own send buffer follows its congestion control. This is Debian's.
        site.robot.ip("route replace local 127.0.0.1 dev lo table local congctl cubic")
        yield site


def through_connect(site):
    connect = site.start(site.laptop, "mobistream", "connect", "robot", "flood", **PIPES)
    return flood.bytes_after_ctrl_c(connect.stdout.read, connect.stdin.write)


def through_forward(site):
    site.forward(9001, "flood")
    return int(site.laptop.run(sys.executable, flood.__file__, "dial", "127.0.0.1", "9001"))


@pytest.mark.parametrize("measure", [through_connect, through_forward])
@slow
def test_ctrl_c_on_a_slow_link_waits_behind_few_bytes(slow_site, measure):
    slow_site.serve("flood=9000")
    slow_site.robot.start(sys.executable, flood.__file__, "serve", "9000")
    slow_site.robot.wait_for_port(9000)
    queued = measure(slow_site)
    print(f"{queued=}")
    assert queued < 4 * SLOW_LINK


def test_a_fast_link_gets_a_deeper_queue_from_its_target(lab):
    site = Site(lab)
    site.serve("flood=9000")
    site.robot.start(sys.executable, flood.__file__, "serve", "9000")
    site.robot.wait_for_port(9000)
    site.start(site.laptop, "sh", "-c", "mobistream connect robot flood >/dev/null", **PIPES)

    def receive_buffer():
        found = re.search(r"\brb(\d+)", site.robot.run("ss", "--tcp", "--memory", "dport = :9000"))
        return int(found[1]) if found else 0

    wait_for(lambda: receive_buffer() >= WIDE_BUFFER, "serve to take bigger pieces")


@slow
def test_ctrl_c_in_ssh_waits_behind_no_more_than_without_mobistream(slow_site):
    slow_site.serve("ssh=22")
    ssh = OpenSsh(slow_site)
    ssh.listen(22)

    def measure(destination):
        terminal = ssh.start("-tt", destination, "cat /dev/urandom")
        return flood.bytes_after_ctrl_c(terminal.stdout.read, terminal.stdin.write)

    roaming, plain = measure("robot"), measure("robot.test")
    print(f"{roaming=} {plain=}")
    assert roaming < plain + 2 * SLOW_LINK
