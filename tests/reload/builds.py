"""Two installed builds, each in a venv, and the link on the PATH that leads to one of them."""

import compileall
import itertools
import shutil
import sysconfig
import venv
from pathlib import Path

import mobistream
from mobistream.version import VERSION
from tests.cli.processes import Command

NEXT_VERSION = "99.0.0"
_SCRIPT = """#!{python}
import os, signal, sys
is_check = "--saved-state=check" in sys.argv
{fault}
from mobistream.cli.main import main
main()
"""


def install_builds(folder):
    """Give each version's venv. They share the dependencies of the one that is running."""
    builds, source = {}, Path(mobistream.__file__).parent
    for version in VERSION, NEXT_VERSION:
        venv.create(build := folder / version, symlinks=True)
        (packages,) = build.glob("lib/python*/site-packages")
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        source = shutil.copytree(source, packages / "mobistream")
        (source / "version.py").write_text(f'VERSION = "{version}"  # installed\n')
        compileall.compile_dir(source, quiet=1)  # as pip does
        compileall.compile_file(source / "version.py", quiet=1, force=True)
        builds[version] = build
    return builds


class Installation:
    def __init__(self, builds, folder):
        self._builds, self._numbers = builds, itertools.count()
        self.link = folder / "mobistream"
        self.first = self.switch(VERSION)

    def script(self, version=NEXT_VERSION, fault=""):
        """`fault` is code that the program runs first."""
        script = self.link.with_name(f"mobistream-{next(self._numbers)}")
        script.write_text(_SCRIPT.format(python=self._builds[version] / "bin/python", fault=fault))
        script.chmod(0o755)
        return script

    def switch(self, version=NEXT_VERSION, fault=""):
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(script := self.script(version, fault))
        return script

    def start(self, *arguments, under=(), **options):
        return Command(*arguments, "--json-logs", program=[*under, self.link], **options)

    async def run(self, *arguments):
        """Give the status, stdout and stderr. Faults don't affect it."""
        with Command(*arguments, program=[self.first]) as command:
            return await command.status(), command.output.decode(), command.said

    async def reload(self, process=None):
        status, output, said = await self.run("reload", *_only(process))
        assert (status, said) == (0, ""), said
        return output

    async def fail_to_reload(self, process=None):
        status, output, said = await self.run("reload", *_only(process))
        assert (status, output) == (1, ""), said
        return said


def _only(process):
    return ["--pid", process.pid] if process else []
