"""Counts a sweep's outcomes, and prints them."""

from collections import Counter

LEAST_DIRECT_SHARE = 0.95


class Tally:
    def __init__(self):
        self.equal, self.wrong, self.unbuilt = [], [], []
        self.bytes = Counter()

    def skip(self, name, error):
        self.unbuilt.append(name)
        print(f"{name}: not built: {one_line(error)}", flush=True)

    def add(self, name, problems, reports):
        (self.wrong if problems else self.equal).append(name)
        reasons = Counter()
        for report in reports:
            self.bytes.update(
                {way: report[f"{way}_bytes"] for way in ("direct", "read", "streamed")}
            )
            reasons.update(report["reasons"])
        outcome = f"DIFFERS: {problems[:3]}" if problems else "equal"
        print(f"{name}: {outcome}{f', not direct: {dict(reasons)}' if reasons else ''}", flush=True)

    def conclude(self):
        """The exit status."""
        share = self.bytes["direct"] / max(1, self.bytes.total())
        print(
            f"{len(self.equal)} equal, {len(self.wrong)} differ, {len(self.unbuilt)} not built; "
            f"{share:.1%} of bytes direct"
        )
        return int(bool(self.wrong) or not self.equal or share < LEAST_DIRECT_SHARE)


def one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
