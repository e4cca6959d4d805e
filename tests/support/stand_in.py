"""Puts the stand-in CUDA driver in place of the real one, and reads its log."""

import os

from tests.support.command import BUILT


class StandIn:
    def __init__(self, folder):
        self._log = folder / "stand_in.log"

    def env(self, devices=4, memory=None, fail=None, group_size=None):
        search_path = [str(BUILT / "loader/device/stand_in"), os.environ.get("LD_LIBRARY_PATH")]
        settings = {
            "LD_LIBRARY_PATH": ":".join(filter(None, search_path)),
            "STAND_IN_CUDA_LOG": self._log,
            "STAND_IN_CUDA_DEVICES": devices,
            "STAND_IN_CUDA_MEMORY": memory,
            "STAND_IN_CUDA_FAIL": fail,
            "STAND_IN_CUDA_GROUP_SIZE": group_size,
        }
        return {name: str(value) for name, value in settings.items() if value is not None}

    def entries(self, kind):
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        return [line.removeprefix(f"{kind}: ") for line in lines if line.startswith(f"{kind}: ")]

    def calls(self, function):
        counts = (entry.split() for entry in self.entries("calls"))
        return sum(int(count) for name, count in counts if name == function)

    def total(self, kind):
        """Of a count that each process logs at its exit."""
        return sum(map(int, self.entries(kind)))

    def assert_used_correctly(self):
        assert self.entries("calls"), "the stand-in was never loaded"
        assert self.entries("violation") == []
        assert self.entries("leak") == []

    def clear_log(self):
        self._log.unlink()
