"""`coppice serve e2b`, for tests that run in a network of their own."""

import os
import subprocess
from unittest import mock

from support import Case

DEBIAN = f"{os.environ['TOOLS']}/debian.tar"


class Served(Case):
    options = ()

    def setUp(self):
        super().setUp()
        self.serve()

    def serve(self, *options):
        line = ["coppice", "serve", "e2b", *self.options, *options]
        self.server = server = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        self.addCleanup(server.communicate)
        self.addCleanup(server.terminate)
        exports = dict(server.stdout.readline().removeprefix("export ").strip().split("=") for _ in range(3))
        self.enterContext(mock.patch.dict(os.environ, exports))

    def restart(self, *options):
        self.server.kill()
        self.server.wait()
        self.serve(*options)
