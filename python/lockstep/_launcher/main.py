"""Reads the launcher's command line: [--template=FD] [--snapshots] -- SCRIPT ARGUMENTS..."""

from .script import Script


def main(words: list[str]) -> None:
    end = words.index("--")
    flags = dict(word.partition("=")[::2] for word in words[:end])
    script = Script(words[end + 1 :])
    follower = None
    if "--snapshots" in flags:
        from .following import Follower

        follower = Follower(script)
    if "--template" in flags:
        from . import template

        template.serve(int(flags["--template"]), script)
    if follower is None:
        script.run()
    else:
        follower.run()
